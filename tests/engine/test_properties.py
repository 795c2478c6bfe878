"""Seeded shapes, dtypes, layouts and buffer sizes, against naive numpy."""

import random

import msgpack
import numpy as np
import pytest
from ml_dtypes import bfloat16

import streamconv
from streamconv.basics.memory import Budget
from streamconv.engine import plan
from streamconv.formats import checkpoint_layout
from tests.support import checkpoints
from tests.support.checkpoints import (
    EPS_AND_THETA,
    SETTINGS,
    assert_same_tensors,
    flip_bit,
    load_tensors,
    naive_conversion,
    random_params,
    save,
    save_folder,
    stacked,
)
from tests.support.lanes import shrink_buffers

TARGETS = {"keep": None, "bf16": bfloat16, "fp16": np.float16, "fp32": np.float32}
FLOATS = [bfloat16, np.float16, np.float32, np.float64]


def save_somehow(rng, path, params, monkeypatch):
    axis = rng.choice([None, None, 0, 1])
    items = list((params if axis is None else stacked(params, axis)).items())
    rng.shuffle(items)
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", rng.choice([2**30, 2**30, 5000, 30_008]))
    return save(path, dict(items), rng.choice(["", "params/", "params/params/"]), plain=rng.random() < 0.3)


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
    assert streamconv.inspect(tmp_path / "huge").parameters == length // 2 + sum(
        value.size for value in params.values()
    )
    streamconv.convert(tmp_path / "opt_state", out, settings=SETTINGS)
    assert_same_tensors(load_tensors(out), naive_conversion(params, 4))


def random_model(rng, seed):
    kv, head_dim = rng.randint(1, 3), rng.choice([2, 4, 10, 16, 64])
    heads = kv * rng.randint(1, 3)
    shape = {"vocab": rng.randint(3, 700), "hidden": rng.randint(4, 200), "ffn": rng.randint(4, 600)}
    shape |= {"layers": rng.randint(1, 3), "heads": heads, "kv": kv, "head_dim": head_dim}
    return shape, {"num_attention_heads": heads, **EPS_AND_THETA}


def as_diff(params, base):
    """The diff, and the model that adding it to the base gives."""
    diff = {name: (value.astype("f4") - base[name]).astype(value.dtype) for name, value in params.items()}
    return diff, {
        name: (value.astype("f8" if value.itemsize == 8 else "f4") + base[name].astype("f4")).astype(
            value.dtype
        )
        for name, value in diff.items()
    }


def as_adapter(rng, base, dtype):
    """Small whole numbers of eighths, so that the product is exact and the merge has one right answer."""
    draw, factors = np.random.default_rng(rng.randrange(99)), {}
    merged = {name: value.astype(dtype) for name, value in base.items()}
    for name, kernel in base.items():
        if "/h/" in name and kernel.ndim == 2:
            a, b = (draw.integers(-8, 8, shape) / 8 for shape in ((len(kernel), 1), (1, kernel.shape[1])))
            factors |= {
                name.replace("kernel", "lora_A"): a.astype(bfloat16),
                name.replace("kernel", "lora_B"): b.astype("f4"),
            }
            merged[name] = (kernel.astype("f4") + (3 * a @ b).astype("f4")).astype(dtype)
    return factors, merged


@pytest.mark.parametrize("seed", range(24))
def test_any_checkpoint_in_any_buffers(seed, tmp_path, out, monkeypatch):
    rng = random.Random(seed)
    shape, settings = random_model(rng, seed)
    stored = params = random_params(seed, **shape, dtype=rng.choice(FLOATS))
    if rng.random() < 0.3:
        stored = params = {
            name: value.astype("f4") if value.ndim == 1 else value for name, value in params.items()
        }
    options, kind = (
        {"dtype": rng.choice(list(TARGETS)), "settings": settings},
        rng.choice(["whole", "diff", "adapter"]),
    )
    if kind != "whole":
        base = random_params(seed + 1000, **shape, dtype=rng.choice(FLOATS[:3]))
        options["no_diff_check"] = True
        if rng.random() < 0.5:
            options["base"] = save_somehow(rng, tmp_path / "base", base, monkeypatch)
        else:
            options["base"] = save_folder(
                tmp_path / "base", naive_conversion(base, shape["head_dim"]), **settings
            )
        merged_as = TARGETS[options["dtype"]] or np.float32
        stored, params = as_diff(params, base) if kind == "diff" else as_adapter(rng, base, merged_as)
    if kind == "adapter":
        source, options["settings"] = save(tmp_path / "model", stored), settings | {"lora_alpha": 3}
    else:
        source = save_somehow(rng, tmp_path / "model", stored, monkeypatch)

    shrink_buffers(rng, monkeypatch)
    streamconv.convert(source, out, **options)
    wanted = naive_conversion(params, shape["head_dim"], TARGETS[options.pop("dtype")])
    assert_same_tensors(load_tensors(out), wanted)
    assert streamconv.verify(source, out, **options).tensors == len(params)

    name = rng.choice(sorted(wanted))
    position = tuple(map(rng.randrange, wanted[name].shape))
    flip_bit(out, name, position)
    with pytest.raises(streamconv.MismatchError) as mismatch:
        streamconv.verify(source, out, **options)
    assert (mismatch.value.tensor, mismatch.value.position) == (name, position)


@pytest.mark.parametrize("seed", range(12))
def test_any_folder_on_the_way_back(seed, tmp_path, out, monkeypatch):
    rng = random.Random(seed)
    shape, settings = random_model(rng, seed)
    params = random_params(
        seed, **shape | {"hidden": shape["heads"] * shape["head_dim"]}, dtype=rng.choice(FLOATS[:3])
    )
    folder = save_folder(tmp_path / "hf", naive_conversion(params, shape["head_dim"]), **settings)
    dtype, chunk_bytes = rng.choice(list(TARGETS)), rng.choice([2**30, 1000, 20_004])
    for module in (checkpoint_layout, checkpoints):
        monkeypatch.setattr(module, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(plan, "LEAST_PART_BYTES", rng.choice([1, 50_000, 2**28]))
    shrink_buffers(rng, monkeypatch)
    streamconv.to_easylm(folder, out, dtype=dtype)

    order = sorted(params, key=lambda name: ("wte" not in name) + ("/h/" in name) + 2 * ("lm_head" in name))
    cast = {name: params[name].astype(TARGETS[dtype] or params[name].dtype) for name in order}
    assert out.read_bytes() == save(tmp_path / "wanted", cast).read_bytes()
    streamconv.verify(folder, out)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("keep", {"vocab": 4400, "hidden": 1024, "ffn": 4, "heads": 2, "kv": 1, "head_dim": 128}),
        ("fp16", {"vocab": 5, "hidden": 1024, "ffn": 2200, "heads": 2, "kv": 1, "head_dim": 128}),
        ("fp32", {"vocab": 5, "hidden": 1100, "ffn": 4, "heads": 1, "kv": 1, "head_dim": 1024}),
    ],
)
def test_the_least_budget_holds_large_tensors_and_wide_heads(tmp_path, out, dtype, shape, monkeypatch):
    monkeypatch.setattr(Budget, "spare", lambda _, least: least)
    params = random_params(layers=1, **shape)
    source = save(tmp_path / "model", params)
    streamconv.convert(source, out, dtype=dtype, settings={"head_dim": shape["head_dim"], **EPS_AND_THETA})
    assert_same_tensors(load_tensors(out), naive_conversion(params, shape["head_dim"], TARGETS[dtype]))
    assert streamconv.verify(source, out).tensors == len(params)
