"""A bf16 or fp32 checkpoint of any size, any part of which can be made on demand.

A matrix holds pool[row + column] XOR mark[row]. The pool is drawn from N(0, 0.02), and a mark flips
only the sign and the last seven bits, so the values keep that distribution. Every tensor has its own
pool and marks. Rows of the transpose are as cheap to make as rows of the source, so a 130 GB output
can be checked in full as it is written, with no transposing code in common with the converter.
"""

from __future__ import annotations

import bisect
import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgpack
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors.numpy import save_file

from streamconv.families import Family
from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM
from streamconv.families.rules import LM_HEAD, SCORE_HEAD, Sizes
from tests.support import meta
from tests.support.checkpoints import LAYER_NAMES

SETTINGS = ["--set=head_dim=128", "--set=rms_norm_eps=1e-5", "--set=rope_theta=10000"]
FLAX_CHUNK_BYTES = 2**30
PIECE_BYTES = 2**21


def preset_sizes(name: str, layers: int | None = None, family: Family = Llama) -> Sizes:
    preset = family.training.presets[name]
    sizes = Sizes(
        vocab=preset["vocab_size"],
        hidden=preset["hidden_size"],
        ffn=preset["intermediate_size"],
        layers=preset["num_hidden_layers"],
        query_width=preset["num_attention_heads"] * preset["head_dim"],
        kv_width=preset["num_key_value_heads"] * preset["head_dim"],
    )
    return replace(sizes, layers=layers or sizes.layers)


def shrunk(sizes: Sizes, tiny: bool = True) -> Sizes:
    small = Sizes(min(sizes.vocab, 32_000), 256, 768, sizes.layers, query_width=256, kv_width=256)
    return small if tiny else sizes


def default_mib(sizes: Sizes, itemsize: int = 2) -> float:
    """The most memory that a command should take without --max-memory: one layer, or 256 MiB."""
    layer = sizes.hidden * (2 * sizes.query_width + 2 * sizes.kv_width + 3 * sizes.ffn + 2)
    return max(itemsize * layer / 2**20, 256)


@dataclass(frozen=True)
class Values:
    name: str
    shape: tuple[int, ...]
    itemsize: int
    row_step: int = 1  # Only every such row has values; the rest are zeros, and holes in a file.

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @cached_property
    def pool_and_marks(self) -> tuple[NDArray, NDArray]:
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        is_norm = "norm" in self.name or "ln_f" in self.name
        pool = rng.normal(is_norm, 0.02, self.rows + self.columns).astype("<f4").view("<u4")
        marks = rng.integers(0, 2**32, self.rows, "<u4") & (0 if is_norm else 0x807F_007F)
        return tuple(
            (bits >> (32 - 8 * self.itemsize)).astype(f"<u{self.itemsize}") for bits in (pool, marks)
        )

    def source_rows(self, first: int, end: int) -> NDArray:
        pool, marks = self.pool_and_marks
        rows = sliding_window_view(pool, self.columns)[first:end] ^ marks[first:end, None]
        if self.row_step > 1:
            rows[np.arange(first, end) % self.row_step > 0] = 0
        return rows

    def source_columns(self, columns: NDArray) -> NDArray:
        pool, marks = self.pool_and_marks
        result = sliding_window_view(pool, self.rows)[columns]
        result ^= marks
        if self.row_step > 1:
            result *= (np.arange(self.rows) % self.row_step == 0).astype(result.dtype)
        return result


@dataclass(frozen=True)
class Data:
    """A range of one array's bytes."""

    values: Values
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> memoryview:
        width = self.values.columns * self.values.itemsize
        start, end = self.start + part.start, self.start + part.stop
        rows = self.values.source_rows(start // width, -(-end // width))
        return rows.reshape(-1).view(np.uint8).data[start % width :][: end - start]


def _bin_header(length: int) -> bytes:
    width = 1 if length < 2**8 else 2 if length < 2**16 else 4
    return bytes([0xC4 + width // 2]) + length.to_bytes(width, "big")


def _array(shape: tuple[int, ...], data: Data) -> list[bytes | Data]:
    dtype = "bfloat16" if data.values.itemsize == 2 else "float32"
    body = b"\x93" + msgpack.packb(shape) + msgpack.packb(dtype) + _bin_header(len(data))
    length = _bin_header(len(body) + len(data))
    return [bytes([length[0] + 3]) + length[1:] + b"\x01" + body, data]  # An ext's header is a bin's, plus 3.


def _record(values: Values, chunk_bytes: int) -> list[bytes | Data]:
    size = values.rows * values.columns * values.itemsize
    parts = _array(values.shape, Data(values, 0, size))
    if size > chunk_bytes:
        starts = range(0, size, chunk_bytes)
        shape = {str(axis): length for axis, length in enumerate(values.shape)}
        opening = msgpack.packb({"__msgpack_chunked_array__": True, "shape": shape, "chunks": None})[:-1]
        parts = [opening + msgpack.Packer().pack_map_header(len(starts))]
        for index, start in enumerate(starts):
            data = Data(values, start, min(chunk_bytes, size - start))
            parts += [msgpack.packb(str(index)), *_array((len(data) // values.itemsize,), data)]
    return [b"\x92" + msgpack.packb(values.name.split("/")) + _bin_header(sum(map(len, parts))), *parts]


class Checkpoint:
    """In the streaming layout and the trainer's order."""

    def __init__(
        self,
        sizes: Sizes,
        itemsize: int = 2,
        stack_axis: int | None = None,
        optimizer_moments: int | None = None,
        row_step: int = 1,
        chunk_bytes: int = FLAX_CHUNK_BYTES,
        family: Family = Llama,
        lora_rank: int | None = None,
    ) -> None:
        """With `lora_rank`, it is an adapter for a model of these sizes."""
        shapes = {}
        unused = (SCORE_HEAD, LM_HEAD) if family.anatomy.tied_unless_stored else (SCORE_HEAD,)
        for rule in (rule for rule in family.anatomy.rules if rule.role not in unused):
            shape = sizes.shape(rule)
            if not rule.in_layers:
                shapes[rule.easylm] = shape
            elif stack_axis is None:
                shapes |= {EASYLM.name_of(rule, layer): shape for layer in range(sizes.layers)}
            else:
                shapes[EASYLM.name_of(rule, "scan_decoder")] = (
                    *shape[:stack_axis],
                    sizes.layers,
                    *shape[stack_axis:],
                )
        if lora_rank:
            kernels = {
                name[: -len("kernel")]: shape for name, shape in shapes.items() if "/h/" in name and shape[1:]
            }
            shapes = {f"{name}lora_A": (shape[0], lora_rank) for name, shape in kernels.items()}
            shapes |= {f"{name}lora_B": (lora_rank, shape[1]) for name, shape in kernels.items()}
        prefixes = [""] if optimizer_moments is None else ["params/params/"]
        prefixes += [f"opt_state/1/0/{moment}/params/" for moment in range(optimizer_moments or 0)]
        self.arrays = {
            prefix + name: Values(prefix + name, shapes[name], itemsize, row_step)
            for prefix in prefixes
            for name in sorted(shapes)
        }
        self._parts = [part for values in self.arrays.values() for part in _record(values, chunk_bytes)]
        self._starts = np.cumsum([0, *map(len, self._parts)]).tolist()
        self.size = self._starts[-1]

    def pieces(self, start: int, end: int) -> Iterator[bytes | memoryview]:
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            stop = min(end, self._starts[index + 1], start + PIECE_BYTES)
            yield self._parts[index][start - self._starts[index] : stop - self._starts[index]]
            start = stop

    def write(self, path: Path) -> Path:
        with path.open("wb") as file:
            for start, part in zip(self._starts, self._parts, strict=False):
                spans = [(0, len(part))]
                if isinstance(part, Data) and part.values.row_step > 1:
                    width = part.values.columns * part.values.itemsize
                    firsts = range(-part.start, len(part), width * part.values.row_step)
                    spans = [
                        (max(first, 0), min(first + width, len(part)))
                        for first in firsts
                        if first + width > 0
                    ]
                for first, end in spans:
                    file.seek(start + first)
                    file.writelines(self.pieces(start + first, start + end))
            file.truncate(self.size)
        return path


def _meta_name(easylm_name: str) -> str:
    others = {"transformer/wte": "tok_embeddings", "transformer/ln_f": "norm", "lm_head": "output"}
    module = easylm_name.rpartition("/")[0]
    return others.get(module, module).replace("transformer/h/", "layers/").replace("/", ".") + ".weight"


def _meta_slice(values: Values, number: int, count: int) -> NDArray:
    axis = meta.cut_axis(_meta_name(values.name))
    if axis is None:
        return values.source_rows(0, 1)[0]
    pool, marks = values.pool_and_marks
    whole = sliding_window_view(pool, values.columns)[: values.rows]
    operands = np.broadcast_arrays(whole, marks[:, None])
    if not values.name.endswith("embedding"):  # Meta's other matrices are the transposes of EasyLM's.
        operands = [operand.T for operand in operands]
    return np.bitwise_xor(*(np.split(operand, count, axis)[number] for operand in operands), order="C")


def write_in_metas_layout(folder: Path, sizes: Sizes, count: int, head_dim: int = 128) -> Path:
    """The same model as `Checkpoint(sizes)` with `SETTINGS`, in `count` parts."""
    folder.mkdir()
    heads = {"n_heads": sizes.query_width // head_dim, "n_kv_heads": sizes.kv_width // head_dim}
    params = {"dim": sizes.hidden, "n_layers": sizes.layers, "norm_eps": 1e-5, "vocab_size": -1, **heads}
    (folder / "params.json").write_text(json.dumps(params | {"multiple_of": sizes.ffn}))
    arrays = Checkpoint(sizes).arrays
    for number in range(count):
        slices = (
            (_meta_name(name), _meta_slice(values, number, count).view("bfloat16"))
            for name, values in arrays.items()
        )
        meta.torch_save(folder / f"consolidated.{number:02}.pth", slices)
    return folder


def write_peft_adapter(folder: Path, sizes: Sizes, rank: int = 16) -> Path:
    """For every matrix in the layers of `Checkpoint(sizes)`, in float32 as peft saves it."""
    folder.mkdir()
    tensors = {}
    for name, values in Checkpoint(sizes, itemsize=4, lora_rank=rank).arrays.items():
        _, _, layer, *module, factor = name.split("/")
        key = f"base_model.model.model.layers.{layer}.{LAYER_NAMES['/'.join(module)]}.{factor}.weight"
        tensors[key] = values.source_columns(np.arange(values.columns)).view("<f4")
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    modules = sorted({key.split(".")[-3] for key in tensors})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": modules}))
    return folder
