"""The values that a setting accepts, at the edges of each range, and the form in which it keeps them."""

import pytest

from streamconv.families import values

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 16}
YARN = {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 16, "attention_factor": 1.5, "beta_fast": 32.0}
YARN |= {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "truncate": False}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0], "long_factor": [2.0], "factor": 2.0, ORIGINAL: 16}
LONGROPE |= {"attention_factor": 1.5}
ACTIVATION = values.one_of("silu", "gelu_pytorch_tanh")


@pytest.mark.parametrize(
    ("check", "accepted", "refused"),
    [
        (
            values.positive,
            [("1e-9", 1e-9), (3, 3.0), (3.3e38, 3.3e38)],
            [0, 3.4e38, "nan", True, [1], 9**999],
        ),
        (values.share, [(0, 0.0), (1, 1.0), ("0.5", 0.5)], [-0.01, 1.01, "half", None]),
        (values.count, [(1, 1), ("2.0", 2), (2_147_483_647, 2_147_483_647)], [0, 1.5, 2_147_483_648]),
        (values.flag, [(True, True), (1, True), (" YES ", True)], [2, "on", None, 1.0]),
        (values.flag, [(False, False), (0, False), ("No", False)], [""]),
        (values.token, [(0, 0), ("2", 2), (None, None)], [-1, [1]]),
        (values.tokens, [([0, "2"], [0, 2]), (0, 0), (None, None)], [[], [-1], [None]]),
        (values.padding_token, [(-1, None), ("-1", None), (0, 0)], [-2]),
        (values.optional(values.count), [(None, None), ("4", 4)], [0]),
        (values.class_names, [(" A ", ["A"]), (["A"], ["A"])], [[], ["A", "B"], [1], 1]),
        (ACTIVATION, [(" Swish", "silu"), ("gelu_new", "gelu_pytorch_tanh")], ["gelu", ["silu"], None]),
        (values.one_of(False), [("False", False), (0, False)], [True]),
    ],
)
def test_the_range_of_each_kind_of_value(check, accepted, refused):
    for given, kept in accepted:
        assert repr(check(given)) == repr(kept)
    for given in refused:
        with pytest.raises(ValueError, match=r"\w"):
            check(given)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({}, None),
        ({"rope_type": "default"}, None),
        ({"type": "default", "factor": None}, None),
        ({"rope_type": "linear", "factor": "2", "finetuned": True}, {"type": "linear", "factor": 2.0}),
        (
            {"rope_type": "dynamic", "factor": 2, ORIGINAL: 8.0},
            {"type": "dynamic", "factor": 2.0, ORIGINAL: 8},
        ),
        ({"type": "linear", "rope_type": "yarn", "factor": 2}, {"rope_type": "yarn", "factor": 2.0}),
        (LLAMA3, LLAMA3),
        (YARN, YARN),
        (LONGROPE, LONGROPE),
    ],
)
def test_a_rope_scaling_is_kept_in_one_form(given, kept):
    assert repr(values.rope_scaling(given)) == repr(kept)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("linear", "null or a JSON object"),
        ({"factor": 2}, "among linear, dynamic, llama3, yarn, longrope$"),
        ({"type": ["linear"]}, "among"),
        ({"type": "linear"}, "factor and no other fields$"),
        ({"type": "linear", "factor": 2, ORIGINAL: 8}, "factor and no other fields$"),
        ({"type": "dynamic", "factor": 2, "own": 1}, f"no other fields than {ORIGINAL}$"),
        (LLAMA3 | {"high_freq_factor": 1}, "above its low_freq_factor"),
        (LLAMA3 | {ORIGINAL: None}, "an object with"),
        (LONGROPE | {"short_factor": 1}, "are lists"),
        (LONGROPE | {"long_factor": [0]}, "positive"),
    ],
)
def test_a_rope_scaling_that_cannot_be_followed(given, message):
    with pytest.raises(ValueError, match=message):
        values.rope_scaling(given)


def test_a_list_of_one_thing_only():
    lists = (["a", "a"], ["a", "b"], [], "a")
    assert [values.holds_only(each, "a") for each in lists] == [True, False, False, False]
