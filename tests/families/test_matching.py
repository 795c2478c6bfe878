"""Matching stored names and shapes with a family's, at the edges of what is accepted."""

import pytest

from streamconv import InputError
from streamconv.families.gptj import GptJ
from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM, HF, check_layer_count, match_weights, places
from streamconv.families.olmo import Olmo
from streamconv.families.rules import Sizes
from streamconv.formats.views import StoredArray
from streamconv.weights.recognize import recognize

SIZES = Sizes(vocab=50, hidden=16, ffn=24, layers=1, query_width=16, kv_width=8)
NORM, KEY, VALUE = "transformer/ln_f/kernel", *(f"transformer/h/0/attention/w{each}/kernel" for each in "kv")


def arrays(shapes=(), family=Llama, dtype="float32"):
    usual = {EASYLM.name_of(rule, 0): SIZES.shape(rule) for rule, _ in places(family, 1) if not rule.optional}
    return {
        name: StoredArray(None, shape, dtype, ()) for name, shape in (usual | dict(shapes)).items() if shape
    }


def test_the_names_and_shapes_that_transformers_has():
    def in_transformers(family):
        return {HF.name_of(rule, 0): tuple(map(SIZES.length, HF.axes(rule))) for rule, _ in places(family, 1)}

    assert in_transformers(Olmo) == {
        "model.embed_tokens.weight": (50, 16),
        "model.layers.0.self_attn.q_proj.weight": (16, 16),
        "model.layers.0.self_attn.k_proj.weight": (8, 16),
        "model.layers.0.self_attn.v_proj.weight": (8, 16),
        "model.layers.0.self_attn.o_proj.weight": (16, 16),
        "model.layers.0.mlp.up_proj.weight": (24, 16),
        "model.layers.0.mlp.down_proj.weight": (16, 24),
        "model.layers.0.mlp.gate_proj.weight": (24, 16),
        "lm_head.weight": (50, 16),
    }
    assert in_transformers(GptJ)["transformer.h.0.mlp.fc_in.bias"] == (24,)


def test_the_largest_model_that_is_read():
    widest = arrays({"transformer/wte/embedding": (1_048_576, 16)})
    assert match_weights(Llama, EASYLM, widest, "file").sizes == Sizes(1_048_576, 16, 24, 1, 16, 8)
    check_layer_count(2000, "file")
    with pytest.raises(InputError, match="2,001 layers, over the limit of 2,000"):
        check_layer_count(2001, "file")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"transformer/wte/embedding": (1_048_577, 16)}, "over the limit of 1,048,576 for an axis"),
        ({NORM: (1, 16)}, "needs 1 non-empty axes"),
        ({NORM: (0,)}, "needs 1 non-empty axes"),
        ({NORM: (17,)}, r"other weights call for \[16\]"),
        ({KEY: (16, 6), VALUE: (16, 6)}, "no multiple of the keys' width of 6"),
        ({"own": (1,)}, "no place for: own$"),
        ({"own/bias": (1,)}, "No LLaMA trainer has such biases"),
        ({"own": (1,), NORM: None}, f"no place for: own, and lacks {NORM}$"),
        ({NORM: None}, "cut short between two tensors"),
        ({"transformer/h/2000/own": (1,)}, "2,001 layers"),
    ],
)
def test_weights_that_do_not_fit(shapes, message):
    with pytest.raises(InputError, match=message):
        match_weights(Llama, EASYLM, arrays(shapes), "file")


def test_weights_that_are_no_floats():
    with pytest.raises(InputError, match="is int8; weights must be one of"):
        match_weights(Llama, EASYLM, arrays(dtype="int8"), "file")


def test_a_llama_that_is_cut_before_its_first_norm_is_no_olmo():
    with pytest.raises(InputError, match="cut short between two tensors"):
        recognize(arrays(family=Olmo), EASYLM, "file", None)


def test_a_gptj_of_one_layer_is_whole():
    assert recognize(arrays(family=GptJ), EASYLM, "file", None).family is GptJ


def test_a_whole_model_of_one_layer_may_still_be_a_gemma():
    shapes = {"transformer/wte/embedding": (256_000, 16), KEY: (16, 16), VALUE: (16, 16)}
    with pytest.raises(InputError, match="but may be Gemma"):
        recognize(arrays(shapes), EASYLM, "file", None)
