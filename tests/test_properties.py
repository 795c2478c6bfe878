"""Seeded shapes, dtypes, layouts and buffer sizes, against flax's serializer and naive numpy."""

import random

import msgpack
import numpy as np
import pytest
from flax import serialization
from ml_dtypes import bfloat16

import streamconv
from streamconv.checking import compare
from streamconv.commands import convert as convert_command
from streamconv.engine import execute, kernels
from streamconv.engine.blocks import Buffers, cut_into_blocks, padded_width, size_buffers, split
from streamconv.engine.inputs import Inputs
from streamconv.formats.checkpoint import read_catalog
from streamconv.formats.dtypes import DType
from streamconv.memory import DEFAULT_MAX_MEMORY, Budget
from streamconv.sizes import MIB
from streamconv.storage import open_file
from tests.support.checkpoints import (
    HEADS,
    assert_same_tensors,
    load_tensors,
    naive_conversion,
    random_params,
    save,
    stacked,
)
from tests.support.shapes import preset_plan

TARGETS = {"keep": None, "bf16": bfloat16, "fp16": np.float16, "fp32": np.float32}
FLOATS = [bfloat16, np.float16, np.float32, np.float64]


def save_somehow(rng, path, params, monkeypatch):
    axis = rng.choice([None, None, 0, 1])
    items = list((params if axis is None else stacked(params, axis)).items())
    rng.shuffle(items)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", rng.choice([2**30, 2**30, 104, 1000]))
    return save(path, dict(items), rng.choice(["", "params/", "params/params/"]), plain=rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(120))
def test_any_checkpoint_in_any_buffers(seed, tmp_path, out, monkeypatch):
    rng = random.Random(seed)
    kv, head_dim = rng.randint(1, 3), rng.choice([2, 4, 10, 16])
    shape = {"vocab": rng.randint(3, 150), "hidden": rng.randint(4, 70), "ffn": rng.randint(1, 140)}
    shape |= {"layers": rng.randint(1, 3), "heads": kv * rng.randint(1, 3), "kv": kv, "head_dim": head_dim}
    params = random_params(seed, **shape, dtype=rng.choice(FLOATS))
    if rng.random() < 0.3:
        params = {
            name: value.astype(np.float32) if value.ndim == 1 else value for name, value in params.items()
        }
    options = {"dtype": rng.choice(list(TARGETS)), "settings": {"num_attention_heads": shape["heads"]}}
    stored = params
    if rng.random() < 0.3:
        base = random_params(seed + 1000, **shape, dtype=rng.choice(FLOATS[:3]))
        options["base"] = save_somehow(rng, tmp_path / "base", base, monkeypatch)
        stored = {
            name: (value.astype("f4") - base[name]).astype(value.dtype) for name, value in params.items()
        }
        params = {
            name: (diff.astype("f8" if diff.itemsize == 8 else "f4") + base[name].astype("f4")).astype(
                diff.dtype
            )
            for name, diff in stored.items()
        }
    source = save_somehow(rng, tmp_path / "model", stored, monkeypatch)

    widest = max(shape["vocab"], shape["hidden"], shape["ffn"], shape["heads"] * head_dim)
    strip = padded_width(widest) * 16 * rng.choice([1, 3, 50])
    block = max(widest, shape["hidden"] * head_dim) * 8 * rng.choice([1, 2, 7, 100])
    buffers = Buffers(rng.randint(1, 3), strip, block, row_bands=rng.random() < 0.5)
    monkeypatch.setattr(convert_command, "size_buffers", lambda *_: buffers)
    monkeypatch.setattr(execute, "_SMALL_BLOCK", rng.choice([0, 100]))
    monkeypatch.setattr(kernels, "TILE_ROWS", rng.choice([5, 512]))
    monkeypatch.setattr(kernels, "CHUNK", rng.choice([333, 2**17]))
    streamconv.convert(source, out, **options)
    assert_same_tensors(load_tensors(out), naive_conversion(params, head_dim, TARGETS[options.pop("dtype")]))

    monkeypatch.setattr(Inputs, "is_remote", rng.random() < 0.5)
    monkeypatch.setattr(compare, "_TALLEST_BAND", rng.choice([9, 4096]))
    monkeypatch.setattr(compare, "_TALLEST_TILE", rng.choice([21, 512]))
    assert streamconv.verify(source, out, **options).tensors == len(params)


@pytest.mark.parametrize(("budget", "dtype"), [("84MiB", "keep"), ("90MiB", "fp16"), ("1g", "fp32")])
@pytest.mark.parametrize("as_if_remote", [False, True])
def test_tensors_larger_than_the_real_buffers(tmp_path, out, budget, dtype, as_if_remote, monkeypatch):
    monkeypatch.setattr(Inputs, "is_remote", as_if_remote)
    params = random_params(vocab=9000, hidden=1024, ffn=4400, layers=1, heads=8, kv=2, head_dim=128)
    source, options = save(tmp_path / "model", params), {"settings": {"head_dim": 128}, "max_memory": budget}
    streamconv.convert(source, out, dtype=dtype, **options)
    assert_same_tensors(load_tensors(out), naive_conversion(params, 128, TARGETS[dtype]))
    streamconv.verify(source, out, **options)


@pytest.mark.parametrize("as_if_remote", [False, True])
def test_the_least_budget_holds_a_very_wide_head(tmp_path, out, as_if_remote, monkeypatch):
    monkeypatch.setattr(Inputs, "is_remote", as_if_remote)
    monkeypatch.setattr(Budget, "spare", lambda _, least: least)
    params = random_params(vocab=5, hidden=2100, ffn=4, layers=1, heads=1, kv=1, head_dim=1024)
    source, settings = save(tmp_path / "model", params), {"head_dim": 1024}
    streamconv.convert(source, out, dtype="fp32", settings=settings)
    assert_same_tensors(load_tensors(out), naive_conversion(params, 1024, TARGETS["fp32"]))
    assert streamconv.verify(source, out, settings=settings).tensors == len(params)


def test_a_record_over_2_gib_is_found_and_optimizer_state_is_not_read(tmp_path, out):
    params, length = random_params(), 3 * 2**30
    tail = save(tmp_path / "tail", params, "params/params/").read_bytes()
    body = (
        b"\x93"
        + msgpack.packb([length // 2])
        + msgpack.packb("bfloat16")
        + b"\xc6"
        + length.to_bytes(4, "big")
    )
    ext = b"\xc9" + (len(body) + length).to_bytes(4, "big") + b"\x01" + body
    for key in ("opt_state", "huge"):
        with (tmp_path / key).open("wb") as file:  # Sparse.
            file.write(
                b"\x92" + msgpack.packb([key]) + b"\xc6" + (len(ext) + length).to_bytes(4, "big") + ext
            )
            file.seek(length, 1)
            file.write(tail)
    assert read_catalog(open_file(str(tmp_path / "huge"))).arrays["huge"].extents[0].length == length
    streamconv.convert(tmp_path / "opt_state", out, settings=HEADS)
    assert_same_tensors(load_tensors(out), naive_conversion(params, 4))


def test_split_covers_a_range_within_its_limit():
    rng = random.Random(0)
    for _ in range(2000):
        whole, most, multiple = (
            range(5, 5 + rng.randint(1, 900)),
            rng.randint(1, 300),
            rng.choice([1, 32, 100]),
        )
        parts = split(whole, most, multiple)
        assert [index for part in parts for index in part] == list(whole)
        assert max(map(len, parts)) <= most
        assert multiple > most or all(len(part) % multiple == 0 for part in parts[:-1])


@pytest.mark.parametrize("row_bands", [False, True])
@pytest.mark.parametrize("cores", [1, 2, 64])
def test_buffers_fit_what_the_budget_spares(row_bands, cores, monkeypatch):
    monkeypatch.setattr("streamconv.engine.blocks.allowed_cores", lambda: cores)
    tensors = preset_plan("llama3_70b", DType.F16).tensors
    for spare in range(14 * MIB, 400 * MIB, 7 * MIB):
        monkeypatch.setattr(Budget, "spare", lambda _, least, spare=spare: max(spare, least))
        buffers = size_buffers(tensors, Budget(DEFAULT_MAX_MEMORY), row_bands, 0)
        assert buffers.threads * buffers.strip_bytes + 2 * buffers.block_bytes <= max(spare, 20 * MIB)
        for tensor in tensors[:9] + tensors[-3:]:
            rows, columns = cut_into_blocks(tensor, buffers)
            assert len(rows[0]) * len(columns[0]) * 2 <= buffers.block_bytes
