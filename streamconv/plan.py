"""The plan fixes the place of every output byte. Making it does no I/O."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from streamconv.formats import hf_folder, json_file
from streamconv.formats.dtypes import DType
from streamconv.formats.matrix import Matrix
from streamconv.formats.safetensors_file import Entry, build_header
from streamconv.llama import hf_config, tensors
from streamconv.llama.weights import Slot, Weights
from streamconv.storage.output_file import ALIGNMENT


@dataclass(frozen=True)
class Tensor:
    entry: Entry
    source_name: str
    source: Matrix
    base: Matrix | None  # Added to the source, which is then a diff.
    transposed: bool
    reordered_head: int | None  # The size of a head whose even rows move before its odd rows.

    @property
    def keeps_bits(self) -> bool:
        """Its values only change places: nothing is added and nothing is cast."""
        return self.base is None and self.source.dtype is self.entry.dtype

    @property
    def label(self) -> str:
        return f"{self.source_name} ({self.entry.name})"


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes
    tensors: tuple[Tensor, ...]

    @property
    def data_size(self) -> int:
        return sum(tensor.entry.size for tensor in self.tensors)

    @property
    def size(self) -> int:
        return len(self.header) + self.data_size

    def placed(self) -> Iterator[tuple[Tensor, int]]:
        offset = len(self.header)
        for tensor in self.tensors:
            yield tensor, offset
            offset += tensor.entry.size


@dataclass(frozen=True)
class Plan:
    shards: tuple[Shard, ...]
    small_files: dict[str, bytes]  # The configs, the index and any tokenizer.
    dtype: DType  # That of most bytes.
    parameters: int

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) + sum(map(len, self.small_files.values()))


def make_plan(
    weights: Weights,
    base: Weights | None,
    settings: Mapping[str, Any],
    dtype: DType | None,
    tokenizer_files: Mapping[str, bytes],
) -> Plan:
    """A shard for each layer and a last one for the rest. With no `dtype`, each tensor keeps its own."""

    def tensor(slot: Slot) -> Tensor:
        role, layer = slot
        source = weights.matrices[slot]
        reordered = role.rotary and settings["rope_layout"] == "interleaved"
        return Tensor(
            Entry(role.hf_name(layer), dtype or source.dtype, role.hf_shape(weights.sizes)),
            role.easylm_name(layer),
            source,
            base.matrices[slot] if base else None,
            role.transposed,
            settings["head_dim"] if reordered else None,
        )

    outer = [tensors.EMBEDDING, tensors.FINAL_NORM]
    if not settings["tie_word_embeddings"]:
        outer.append(tensors.HEADS[settings["architectures"][0]])
    groups = [
        [tensor((role, layer)) for role in tensors.LAYER_ROLES] for layer in range(weights.sizes.layers)
    ]
    groups.append([tensor((role, None)) for role in outer])
    shards = tuple(
        _shard(hf_folder.shard_name(number, len(groups)), group) for number, group in enumerate(groups, 1)
    )

    entries = {tensor.entry: shard.name for shard in shards for tensor in shard.tensors}
    bytes_by_dtype: Counter[DType] = Counter()
    for entry in entries:
        bytes_by_dtype[entry.dtype] += entry.size
    main_dtype = bytes_by_dtype.most_common(1)[0][0]
    parameters = sum(math.prod(entry.shape) for entry in entries)
    documents = {
        hf_folder.CONFIG: hf_config.model_config(settings, main_dtype),
        hf_folder.GENERATION_CONFIG: hf_config.generation_config(settings),
        hf_folder.INDEX: {
            "metadata": {"total_parameters": parameters, "total_size": bytes_by_dtype.total()},
            "weight_map": dict(sorted((entry.name, shard) for entry, shard in entries.items())),
        },
    }
    small_files = {name: json_file.serialize(document) for name, document in documents.items()}
    return Plan(shards, {**small_files, **tokenizer_files}, main_dtype, parameters)


def _shard(name: str, group: list[Tensor]) -> Shard:
    # Tensors of whole disk blocks go first, to stay aligned for direct writes. The rest go widest
    # dtype first, so that each starts at a multiple of its item size.
    group = sorted(
        group, key=lambda tensor: (tensor.entry.size % ALIGNMENT > 0, -tensor.entry.dtype.itemsize)
    )
    return Shard(name, build_header([tensor.entry for tensor in group]), tuple(group))
