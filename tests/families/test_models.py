"""What a settled model of each family computes, writes and tells its trainers."""

import pytest

from streamconv import InputError
from streamconv.families.gemma import Gemma, GemmaUnderLlamaNames
from streamconv.families.gptj import GptJ
from streamconv.families.llama import Llama
from streamconv.families.mistral import Mistral
from streamconv.families.olmo import Olmo
from streamconv.families.rules import Sizes

HEADS = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
ROPE = {"rope_theta": 50.0, "rms_norm_eps": 0.5}
GPTJ = {"rotary_dim": 8, "layer_norm_epsilon": 0.5, "activation_function": "relu"}
PLAIN = {
    "eps": 0.5,
    "theta": 50.0,
    "activation": "silu",
    "rope_scaling": None,
    "rotary_width": None,
    "norm_subtracts_mean": False,
    "norm_offset": 0,
    "embedding_scale": 1,
    "clip_qkv": None,
    "window": None,
    "parallel_block": False,
}
OF_GPTJ = {"theta": 1e4, "activation": "relu", "rotary_width": 8, "parallel_block": True}


@pytest.mark.parametrize(
    ("family", "settings", "own"),
    [
        (Llama, ROPE, {}),
        (Mistral, ROPE | {"sliding_window": 9}, {"window": 9}),
        (
            Gemma,
            ROPE | {"hidden_act": "gelu"},
            {"activation": "gelu", "norm_offset": 1, "embedding_scale": 8},
        ),
        (Olmo, ROPE | {"clip_qkv": 3}, {"clip_qkv": 3, "norm_subtracts_mean": True}),
        (GptJ, GPTJ, OF_GPTJ | {"norm_subtracts_mean": True}),
    ],
)
def test_the_forward_pass(family, settings, own):
    assert vars(family(**HEADS, **settings).computation()) == PLAIN | own


@pytest.mark.parametrize(
    ("family", "constants", "absent"),
    [
        (Llama, {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}, {"rope_layout"}),
        (Mistral, {"hidden_act": "silu"}, {"rope_layout"}),
        (Gemma, {"attention_bias": False}, set()),
        (Olmo, {"hidden_act": "silu", "attention_bias": False}, {"head_dim", "rms_norm_eps"}),
        (GptJ, {"scale_attn_weights": True}, {"head_dim", "num_key_value_heads"}),
    ],
)
def test_the_keys_of_config_json(family, constants, absent):
    assert family.config_keys.constants == constants
    assert {key for key in family.specs() if not family.is_in_config(key)} == absent


@pytest.mark.parametrize("family", [Llama, Mistral, Gemma, Olmo, GptJ])
def test_the_settings_on_which_files_may_disagree(family):
    free = {"max_position_embeddings", "architectures", "tie_word_embeddings"}
    free |= {"bos_token_id", "eos_token_id", "pad_token_id", *["hidden_act"] * (family is Gemma)}
    assert {key for key, spec in family.specs().items() if not spec.shapes_logits} == free
    assert family.specs()["max_position_embeddings"].default == 2048


def test_the_tensors_that_are_no_weights_of_the_text_model():
    assert Llama.anatomy.buffers == (".inv_freq", ".cos_cached", ".sin_cached")
    assert GptJ.anatomy.buffers == (".attn.bias", ".attn.masked_bias")
    assert Llama.anatomy.vision == ("transformer/vte/embedding", "vision_head/kernel")


@pytest.mark.parametrize(
    ("vocab", "pad", "eos", "wanted"),
    [
        (32_000, None, 2, 0),
        (32_000, 5, 2, 5),
        (32_000, 2, 2, 0),
        (32_000, 5, [2, 5], 0),
        (128_256, 5, 2, 5),
        (128_264, None, 2, 128_255),
        (128_248, None, 2, 128_247),
        (128_247, None, 2, 0),
    ],
)
def test_the_padding_of_a_trainer_is_never_eos(vocab, pad, eos, wanted):
    assert Llama(vocab_size=vocab, pad_token_id=pad, eos_token_id=eos).padding_for_training() == wanted


def test_each_setting_has_the_names_that_trainers_read():
    config = Llama(**ROPE, max_position_embeddings=9, rope_layout="half").trainer_config()
    keys = ("max_sequence_length", "theta", "use_hf_rotary_emb", "use_scaled_rope", "scan_layers")
    assert [config[key] for key in keys] == [9, 50.0, True, False, False]
    assert Olmo(**ROPE).trainer_config()["rms_norm_eps"] == 0.5
    for activation, old_name in [("gelu_pytorch_tanh", "gelu_new"), ("gelu", "gelu")]:
        config = Gemma(hidden_act=activation).trainer_config()
        assert (config["hidden_act"], config["hidden_activation"]) == (old_name, activation)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({}, None),
        ({"hidden_act": "gelu"}, "gelu_pytorch_tanh"),
        ({"hidden_act": "gelu", "hidden_activation": "gelu"}, "gelu"),
        ({"hidden_activation": "gelu"}, "gelu"),
        ({"hidden_act": "gelu_new", "hidden_activation": "gelu"}, "gelu_new"),
    ],
)
def test_gemmas_activation(config, wanted):
    assert Gemma.read_config(config).get("hidden_act") == wanted


def test_mistrals_window_is_off_if_no_layer_has_it():
    for kind, window in [("full_attention", None), ("sliding_attention", 8)]:
        assert Mistral.read_config({"sliding_window": 8, "layer_types": [kind]}) == {"sliding_window": window}


def test_gptjs_rotary_part_and_activation():
    for stated, wanted in [
        ({"rotary_dim": 0}, 16),
        ({"rotary_dim": None}, 16),
        ({"rotary_dim": 8}, 8),
        ({}, None),
    ]:
        assert GptJ.read_config({"n_embd": 64, "n_head": 4, **stated}).get("rotary_dim") == wanted
    assert "rotary_dim" not in GptJ.read_config({"n_embd": 64, "n_head": 0, "rotary_dim": None})
    assert GptJ(head_dim=16, rotary_dim=16).rotary_dim == 16
    for width in (7, 18):
        with pytest.raises(InputError, match="even and at most 16"):
            GptJ(head_dim=16, rotary_dim=width)
    for name in ("gelu_new", "gelu_pytorch_tanh", "gelu", "relu", "silu"):
        assert GptJ.specs()["activation_function"].check(name) == name


@pytest.mark.parametrize(
    ("vocab", "query", "key", "reason"),
    [
        (256_000, 64, 64, "no lm_head, and a vocabulary as large as Gemma's"),
        (255_999, 64, 64, None),
        (255_999, 128, 128, "no lm_head, and a wq that is not square"),
        (256_000, 64, 32, None),
    ],
)
def test_the_shapes_that_suggest_a_gemma_under_llamas_names(vocab, query, key, reason):
    assert GemmaUnderLlamaNames.why_shapes_suggest_it(Sizes(vocab, 64, 8, 1, query, key)) == reason


def test_the_pairs_of_token_ids_that_nobody_chose():
    assert Llama.unlikely_tokens(32_000) == ((0, 1),)
    assert Llama.unlikely_tokens(128_256) == ((0, 1), (1, 2))


LOAD, LLAMA_JSON = "--load_checkpoint={checkpoint}", "--load_llama_config=json::{config}"
LLAMA_TRAIN = "EasyLM.models.llama.llama_train"
TULU = f"{LOAD} {LLAMA_JSON} --num_epochs=1 --tokenizer_pad_token_id={{padding}}"
FIELDS = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    rms_norm_eps max_position_embeddings rope_theta
"""
UPSTREAM = " ".join([LLAMA_TRAIN, LOAD, *(f"--llama.{name}={{{name}}}" for name in FIELDS.split())])
SPM, FOLDER, JSON = (True, False), (False, False), (False, True)
COMMANDS = {
    Llama: [
        (f"{UPSTREAM} --tokenizer", FOLDER),
        (f"{UPSTREAM} --tokenizer", FOLDER),
        (f"lwm.train {LOAD} {LLAMA_JSON} --update_llama_config=dict(scan_layers=False) --tokenizer", FOLDER),
        (f"{LLAMA_TRAIN} {TULU} --tokenizer", JSON),
        (f"{LLAMA_TRAIN}_rm {TULU} --load_from_causal_lm=False --tokenizer", JSON),
        (f"{LLAMA_TRAIN} {LOAD} {LLAMA_JSON} --tokenizer.vocab_file", SPM),
    ],
    Mistral: [
        (
            f"EasyLM.models.mistral.mistral_train {LOAD} --load_mistral_config=json::{{config}} "
            "--tokenizer.vocab_file",
            SPM,
        )
    ],
    Olmo: [
        (
            f"EasyLM.models.olmo.olmo_train {LOAD} --load_olmo_config=json::{{config}} --num_epochs=1 "
            "--tokenizer",
            FOLDER,
        )
    ],
    GptJ: [
        (f"EasyLM.models.gptj.gptj_train {LOAD} --load_gptj_config=json::{{config}} --tokenizer.name", FOLDER)
    ],
    Gemma: [(f"EasyLM.models.gemma.gemma_train {LOAD}", FOLDER)],
}


@pytest.mark.parametrize("family", COMMANDS)
def test_how_each_trainer_is_started_and_which_tokenizer_it_takes(family):
    assert [
        (
            " ".join(filter(None, [script.module, *script.flags, script.tokenizer_flag])),
            (script.needs_sentencepiece, script.needs_tokenizer_json),
        )
        for script in family.training.scripts
        if script.module and script.model_type == family.model_type
    ] == COMMANDS[family]


def test_gemmas_trainer_needs_frozen_dicts():
    assert Gemma.training.scripts[0].environment == {"FLAX_RETURN_FROZENDICT": "true"}
