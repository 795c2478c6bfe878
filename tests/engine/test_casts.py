"""Values that a cast or a diverged run would ruin. The full tests hold the casts against torch."""

import numpy as np
import pytest

import streamconv
from tests.support.checkpoints import FLAGS, SETTINGS, flip_bit, load_tensors, random_params, save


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
    outcome = cli("convert", source, out, *FLAGS, "--dtype", target, *flags)
    outcome.refused("transformer/h/1/feed_forward/w2/kernel", "would become infinite")
    assert not out.exists()


def test_the_largest_value_that_rounds_down_is_converted(tmp_path, out):
    streamconv.convert(checkpoint_holding(tmp_path, 65519.996, "f4"), out, dtype="fp16", settings=SETTINGS)
    assert converted_value(out) == 65504


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("stored", ["bfloat16", "f2", "f4", "f8"])
@pytest.mark.parametrize("target", ["keep", "fp16", "bf16"])
def test_a_diverged_run_stops_unless_allowed(cli, tmp_path, out, value, stored, target):
    source, flags = checkpoint_holding(tmp_path, value, stored), [*FLAGS, "--dtype", target]
    cli("convert", source, out, *flags).refused("h/1/feed_forward/w2", "diverged", "--allow-nonfinite")
    assert not out.exists()
    assert cli("convert", source, out, *flags, "--allow-nonfinite").code == 0
    np.testing.assert_equal(converted_value(out), value)
    assert cli("verify", source, out).code == 0


@pytest.mark.parametrize(("target", "is_found"), [("keep", True), ("fp32", False)])
def test_another_nan_for_a_nan_is_a_difference_only_where_bits_are_kept(cli, tmp_path, out, target, is_found):
    source = checkpoint_holding(tmp_path, np.nan, "bfloat16")
    streamconv.convert(source, out, dtype=target, allow_nonfinite=True, settings=SETTINGS)
    flip_bit(out, "model.layers.1.mlp.down_proj.weight", (5, 3))
    assert np.isnan(converted_value(out))
    assert ("differs at [5, 3]" in cli("verify", source, out).err) == is_found
