"""Telling diffs from models and right bases from wrong ones, for every way of rounding them."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from streamconv.weights.diffs import _is_the_base
from tests.support import arguments
from tests.support.checkpoints import FLAGS, load, random_params, save

TYPES = {"bf16": bfloat16, "fp16": np.float16, "fp32": np.float32}
SHAPE = {"hidden": 64, "head_dim": 16, "ffn": 96}


def tuned_from(base, change, dtype):
    """`change` is relative to the size of the weights."""
    rng = np.random.default_rng(7)
    noise = {
        name: rng.standard_normal(value.shape) * value.astype("f4").std() for name, value in base.items()
    }
    return {name: (value.astype("f4") + change * noise[name]).astype(dtype) for name, value in base.items()}


def diff_of(tuned, base, dtype):
    return {name: (tuned[name].astype("f4") - base[name].astype("f4")).astype(dtype) for name in base}


@pytest.fixture
def inspect_with(cli, tmp_path):
    def run(types, change, base_seed):
        tuned_type, base_type, diff_type = (TYPES[name] for name in types.split())
        right = random_params(0, **SHAPE, dtype=base_type)
        diff = save(tmp_path / "diff", diff_of(tuned_from(right, change, tuned_type), right, diff_type))
        base = save(tmp_path / "base", random_params(base_seed, **SHAPE, dtype=base_type))
        return cli("convert", diff, tmp_path / f"out{base_seed}", *FLAGS, "--base", base)

    return run


# The types of the tuned model, the base and the diff, and the size of the change.
@pytest.mark.parametrize(
    ("types", "change"),
    [
        ("bf16 bf16 bf16", 0.01),
        ("bf16 bf16 bf16", 1),
        ("bf16 fp16 bf16", 0.01),
        ("bf16 fp16 bf16", 0.1),
        ("fp16 bf16 bf16", 0.1),
        ("fp16 fp16 fp16", 0.3),
        ("fp16 fp16 fp32", 0.5),
    ],
)
def test_where_the_sums_can_show_it_only_the_right_base_passes(inspect_with, types, change):
    assert inspect_with(types, change, base_seed=0).code == 0
    inspect_with(types, change, base_seed=1).refused("nothing confirms", "--no-diff-check")


@pytest.mark.parametrize(
    ("types", "change"),
    [
        ("fp32 bf16 bf16", 0.01),
        ("fp32 bf16 fp16", 0.003),
        ("fp32 fp32 fp32", 0.1),
        ("fp32 bf16 fp16", 0.0001),
        ("bf16 bf16 bf16", 0),
    ],
)
def test_where_the_sums_can_show_nothing_the_right_base_passes(inspect_with, types, change):
    outcome = inspect_with(types, change, base_seed=0)
    assert (outcome.code, "cannot show whether --base is the right model" in outcome.err) == (0, True)


def verdicts(types, change):
    """On one matrix: for its base, for a sibling that is 5% away from that, and for an unrelated model."""
    tuned_type, base_type, diff_type = (TYPES[name] for name in types)
    noise = 0.02 * np.random.default_rng(0).standard_normal((4, 9000))
    right, sibling, unrelated = (
        values.astype(base_type).astype("f8") for values in (noise[0], noise[0] + 0.05 * noise[1], noise[2])
    )
    tuned = (right + change * noise[3]).astype(tuned_type).astype("f8")
    diff = (tuned - right).astype(diff_type).astype("f8")
    return [_is_the_base(diff[diff != 0], base[diff != 0]) for base in (right, sibling, unrelated)]


@pytest.mark.parametrize("types", list(itertools.product(TYPES, repeat=3)), ids=" ".join)
def test_every_mix_of_types(types):
    for change in (1e-6, 1e-4, 0.001, 0.01, 0.1, 0.3, 1):
        found = verdicts(types, change)
        assert found[0] in ((None,) if types[0] == "fp32" else (True, None)), change
        if "fp32" not in types[:2] and 0.001 <= change <= 0.3:
            assert found == [True, False, False], change


def test_a_16_bit_model_that_was_then_barely_trained_in_float32(cli, tmp_path, out):
    base = random_params(0, **SHAPE, dtype=bfloat16)
    tuned = tuned_from(tuned_from(base, 0.1, bfloat16), 0.0001, np.float32)
    diff = save(tmp_path / "diff", diff_of(tuned, base, bfloat16))
    assert cli("convert", diff, out, *FLAGS, "--base", save(tmp_path / "base", base)).code == 0


@pytest.fixture(params=["gemma", "olmo"])
def without_telling_norms(request, cli, tmp_path, out):
    """The fixture's weights in bf16, and a command that converts others in their place."""
    checkpoint, flags = arguments(request.param)
    folder = shutil.copytree(Path(checkpoint).parent, tmp_path / "run")
    path = folder / Path(checkpoint).name
    weights = {name: value.astype(bfloat16) for name, value in load(path).items()}
    return weights, lambda params, *more: cli("convert", save(path, params), out, *flags, *more)


@pytest.mark.parametrize(("change", "stored"), [(0.02, "bf16"), (0.5, "bf16"), (0.1, "fp32")])
def test_a_gemma_or_olmo_diff_is_noticed(without_telling_norms, tmp_path, change, stored):
    base, convert = without_telling_norms
    diff = diff_of(tuned_from(base, change, bfloat16), base, TYPES[stored])
    convert(diff).refused("weight diff", "--base", "--no-diff-check")
    convert(diff, "--base", save(tmp_path / "other_diff", diff)).refused("a diff itself")
    assert convert(diff, "--base", save(tmp_path / "base", base)).code == 0


WHOLE_MODELS = {
    "bf16 stored as fp32": lambda one, other: one,
    "bf16 stored as fp16": lambda one, other: one.astype("f2"),
    "bf16 barely trained in fp16": lambda one, other: (one + (other - one) / 1000).astype("f2"),
    "fp16 rounded to bf16": lambda one, other: (one * 1.001).astype("f2").astype(bfloat16),
    "an average of two": lambda one, other: ((one + other) / 2).astype(bfloat16),
    "fp8 stored as bf16": lambda one, other: (one * 64).astype(float8_e4m3fn).astype(bfloat16) / bfloat16(64),
    "pruned": lambda one, other: np.where(one > other, one, 0).astype(bfloat16),
}


@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_a_whole_model_is_not_taken_for_a_diff(without_telling_norms, kind):
    one, convert = without_telling_norms
    other = tuned_from(one, 0.1, bfloat16)
    params = {name: WHOLE_MODELS[kind](one[name].astype("f4"), other[name].astype("f4")) for name in one}
    outcome = convert(params)
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("changed", ["/wv/", "/w2/"])
def test_a_base_that_is_wrong_in_one_kind_of_weight(cli, tmp_path, out, changed):
    right = random_params(0, **SHAPE)
    diff = save(tmp_path / "diff", diff_of(tuned_from(right, 0.01, bfloat16), right, bfloat16))
    other = tuned_from(right, 0.2, bfloat16)
    base = save(tmp_path / "base", {name: (other if changed in name else right)[name] for name in right})
    cli("convert", diff, out, *FLAGS, "--base", base).refused("nothing confirms")
