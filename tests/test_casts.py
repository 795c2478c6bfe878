"""The converter's casts and verify's own, each against torch."""

import itertools

import numpy as np
import pytest
import torch

import streamconv
from streamconv.checking.reference import expected_bits
from streamconv.engine.casts import cast, largest_magnitude
from streamconv.formats.dtypes import DType
from tests.support.checkpoints import HEADS, load_tensors, random_params, save

TORCH = {DType.BF16: torch.bfloat16, DType.F16: torch.float16, DType.F32: torch.float32}
BF16, F16, F32 = TORCH


def engine(bits, source, target):
    out = np.empty(bits.shape, target.bits)
    cast(bits, source, target, largest_magnitude(bits, source), out)
    return out


def reference(bits, source, target):
    return expected_bits(bits, source, None, target)


def patterns(dtype):
    every = np.arange(2**16, dtype="<u2")
    if dtype is not F32:
        return every
    # At and around every value and every tie of both narrow types.
    halves = every.view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        half_ties = halves[:-1] / 2 + halves[1:] / 2
    centres = [every.astype("<u4") << 16, (every.astype("<u4") << 16) + 0x8000, halves.view("<u4")]
    centres += [half_ties.view("<u4"), np.array([65520, -65520], "<f4").view("<u4")]
    return np.concatenate([bits + np.uint32(step) for bits in centres for step in (0, 1, 2**32 - 1)])


def as_torch(bits, dtype):
    return torch.frombuffer(bytearray(bits.tobytes()), dtype=TORCH[dtype])


def assert_matches_torch(result, bits, source, target):
    found, wanted = as_torch(result, target), as_torch(bits, source).to(TORCH[target])
    assert torch.equal(found.isnan(), wanted.isnan())
    numbers = ~wanted.isnan()
    assert torch.equal(found[numbers].view(torch.uint8), wanted[numbers].view(torch.uint8))


@pytest.mark.parametrize("implementation", [engine, reference])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(TORCH, 2)))
def test_every_pattern(implementation, source, target):
    bits = patterns(source)
    assert_matches_torch(implementation(bits, source, target), bits, source, target)


def test_the_fast_path_from_bf16_on_every_pattern_it_takes():
    bits = patterns(BF16)
    bits = bits[bits & 0x7FFF <= 0x477F]
    assert_matches_torch(engine(bits, BF16, F16), bits, BF16, F16)


@pytest.mark.parametrize("implementation", [engine, reference])
def test_float64_is_rounded_once(implementation):
    tie = 1 + 2.0**-8
    values = np.array(
        [tie, tie + 2.0**-40, tie + 2.0**-7 - 2.0**-40, -tie - 2.0**-40, 1e300, 1e-300, 2.0**-133]
    )
    result = implementation(values.view("<u8"), DType.F64, BF16)
    assert result.tolist() == [0x3F80, 0x3F81, 0x3F81, 0xBF81, 0x7F80, 0, 1]


def checkpoint_holding(tmp_path, value, dtype):
    params = random_params(dtype=dtype)
    params["transformer/h/1/feed_forward/w2/kernel"][3, 5] = value
    return save(tmp_path / "model", params)


def converted_value(out):
    return float(load_tensors(out)["model.layers.1.mlp.down_proj.weight"][5, 3])


@pytest.mark.parametrize(
    ("value", "stored", "target"),
    [(65536, "bfloat16", "fp16"), (-65520, "f4", "fp16"), (3.4e38, "f4", "bf16"), (1e39, "f8", "fp32")],
)
@pytest.mark.parametrize("flags", [(), ("--allow-nonfinite",)])
def test_a_finite_value_never_becomes_infinite(cli, tmp_path, out, value, stored, target, flags):
    source = checkpoint_holding(tmp_path, value, stored)
    outcome = cli("convert", source, out, "--set", "head_dim=4", "--dtype", target, *flags)
    outcome.refused("transformer/h/1/feed_forward/w2/kernel", "would become infinite")
    assert not out.exists()


def test_the_largest_value_that_rounds_down_is_converted(tmp_path, out):
    streamconv.convert(checkpoint_holding(tmp_path, 65519.996, "f4"), out, dtype="fp16", settings=HEADS)
    assert converted_value(out) == 65504


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("stored", ["bfloat16", "f2", "f4", "f8"])
@pytest.mark.parametrize("target", ["keep", "fp16", "bf16"])
def test_a_diverged_run_stops_unless_allowed(cli, tmp_path, out, value, stored, target):
    source, flags = checkpoint_holding(tmp_path, value, stored), ["--set", "head_dim=4", "--dtype", target]
    cli("convert", source, out, *flags).refused("h/1/feed_forward/w2", "diverged", "--allow-nonfinite")
    assert not out.exists()
    assert cli("convert", source, out, *flags, "--allow-nonfinite").code == 0
    np.testing.assert_equal(converted_value(out), value)
    assert cli("verify", source, out).code == 0
