"""Matching the LoRA tensors of a trainer with their base, from names and shapes alone."""

import pytest

from streamconv import InputError
from streamconv.families.llama import Llama
from streamconv.families.rules import Sizes
from streamconv.formats.views import StoredArray
from streamconv.settings.facts import Doubt, Rank, facts_of
from streamconv.settings.metadata import Metadata
from streamconv.weights.lora import adapter_in, weights_without_values
from streamconv.weights.recipe import Recipe

STATED = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
STATED |= {"num_attention_heads": 4}
MLP = {"feed_forward/w1": (16, 24), "feed_forward/w2": (24, 16), "feed_forward/w3": (16, 24)}
ATTENTION = {f"attention/w{letter}": (16, 16) for letter in "qkvo"}


def base(**stated):
    return weights_without_values("file", Llama, facts_of(STATED | stated, Rank.RUN, "file"))


def factors(kernels, rank=2, step=1, dtype="float32"):
    return {
        f"transformer/h/0/{name}/{factor}": StoredArray(None, shape[::step], dtype, ())
        for name, (inputs, outputs) in kernels.items()
        for factor, shape in {"lora_A": (inputs, rank), "lora_B": (rank, outputs)}.items()
    }


def matched(arrays, **config):
    return adapter_in(arrays, "file", Metadata("metadata", config=config)).put_on(Recipe(base()), False)


def test_the_shapes_of_a_base_that_is_only_described():
    assert base().sizes == Sizes(50, 16, 24, 1, 16, 16)
    assert base(num_key_value_heads=1).sizes.kv_width == 4
    for key in STATED:
        with pytest.raises(InputError, match="no metadata describes"):
            base(**{key: None})
    with pytest.raises(InputError, match="2,001 layers"):
        base(num_hidden_layers=2001)


def test_each_forks_alpha():
    assert matched(factors(MLP, 1), lora_alpha=0.5).facts[0].value == 0.5
    assert matched(factors(MLP, 3, step=-1), lora_alpha=0.5).facts[0].value == 6
    for unusable in (0, float("inf"), "1"):
        assert isinstance(matched(factors(MLP), lora_alpha=unusable).facts[0].value, Doubt)


@pytest.mark.parametrize(
    ("arrays", "config", "message"),
    [
        (factors(MLP), {"lora_attn": True}, "is missing .*/wq/lora_A"),
        (factors(ATTENTION), {"lora_mlp": True}, "is missing .*/w1/lora_A"),
        (dict(list(factors(MLP).items())[:1]), {}, "is missing .*/w1/lora_B"),
        (factors(MLP | {"own": (16, 16)}), {}, "no place for"),
        (factors(MLP, 0), {}, "rank from 1 to the limit of 1,024"),
        (factors(MLP, dtype="int8"), {}, "must be floats"),
        (factors(MLP), {"lora_rank": 3}, "another lora_rank than the 2"),
        (factors(MLP | {"feed_forward/w3": (16, 25)}), {}, "not an adapter of this base"),
        (factors(ATTENTION, 16), {}, "are square"),
    ],
)
def test_factors_that_do_not_fit(arrays, config, message):
    with pytest.raises(InputError, match=message):
        matched(arrays, **config)
