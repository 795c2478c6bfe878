"""Each family's facts, written out from the trainers' sources and the models' published configs."""

import pytest

from streamconv.families import FAMILIES
from streamconv.families.gemma import Gemma, GemmaUnderLlamaNames
from streamconv.families.gptj import GptJ
from streamconv.families.llama import Llama
from streamconv.families.mistral import Mistral
from streamconv.families.olmo import Olmo
from streamconv.families.rules import Sizes

SCALED_BY_8 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
SCALED_BY_32 = SCALED_BY_8 | {"factor": 32}

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
COLUMNS = (*SIZES, "num_key_value_heads", "head_dim", "max_position_embeddings")
LLAMA_COLUMNS = (*COLUMNS, "rms_norm_eps", "rope_theta", "rope_scaling")
LLAMA = {
    "small": (64256, 768, 3072, 12, 12, 12, 64, 2048, 1e-6, 1e4, None),
    "medium": (64256, 1024, 4096, 24, 16, 16, 64, 2048, 1e-6, 1e4, None),
    "large": (64256, 1536, 6144, 24, 16, 16, 96, 2048, 1e-6, 1e4, None),
    "xlarge": (64256, 2048, 8192, 24, 32, 32, 64, 2048, 1e-6, 1e4, None),
    "1b": (64256, 2048, 5504, 22, 16, 16, 128, 2048, 1e-6, 1e4, None),
    "3b": (64256, 3200, 8640, 26, 32, 32, 100, 2048, 1e-6, 1e4, None),
    "7b": (64256, 4096, 11008, 32, 32, 32, 128, 2048, 1e-6, 1e4, None),
    "13b": (64256, 5120, 13824, 40, 40, 40, 128, 2048, 1e-6, 1e4, None),
    "30b": (64256, 6656, 17920, 60, 52, 52, 128, 2048, 1e-6, 1e4, None),
    "65b": (64256, 8192, 22016, 80, 64, 64, 128, 2048, 1e-5, 1e4, None),
    "llama_1b": (32000, 2048, 5504, 22, 16, 16, 128, 2048, 1e-6, 1e4, None),
    "llama_3b": (32000, 3200, 8640, 26, 32, 32, 100, 2048, 1e-6, 1e4, None),
    "llama_7b": (32000, 4096, 11008, 32, 32, 32, 128, 2048, 1e-6, 1e4, None),
    "llama_13b": (32000, 5120, 13824, 40, 40, 40, 128, 2048, 1e-6, 1e4, None),
    "llama_30b": (32000, 6656, 17920, 60, 52, 52, 128, 2048, 1e-6, 1e4, None),
    "llama_65b": (32000, 8192, 22016, 80, 64, 64, 128, 2048, 1e-5, 1e4, None),
    "debug": (32000, 128, 256, 2, 4, 4, 32, 2048, 1e-6, 1e4, None),
    "llama2_7b": (32000, 4096, 11008, 32, 32, 32, 128, 4096, 1e-5, 1e4, None),
    "llama2_13b": (32000, 5120, 13824, 40, 40, 40, 128, 4096, 1e-5, 1e4, None),
    "llama2_70b 70b": (32000, 8192, 28672, 80, 64, 8, 128, 4096, 1e-5, 1e4, None),
    "llama3_8b 8b3": (128256, 4096, 14336, 32, 32, 8, 128, 8192, 1e-5, 5e5, None),
    "llama3_70b 70b3": (128256, 8192, 28672, 80, 64, 8, 128, 8192, 1e-5, 5e5, None),
    "llama31_8b 8b31": (128256, 4096, 14336, 32, 32, 8, 128, 131072, 1e-5, 5e5, SCALED_BY_8),
    "llama31_70b 70b31": (128256, 8192, 28672, 80, 64, 8, 128, 131072, 1e-5, 5e5, SCALED_BY_8),
    "llama31_405b 405b31": (128256, 16384, 53248, 126, 128, 16, 128, 131072, 1e-5, 5e5, SCALED_BY_8),
    "llama32_1b": (128256, 2048, 8192, 16, 32, 8, 64, 131072, 1e-5, 5e5, SCALED_BY_32),
    "llama32_3b": (128256, 3072, 8192, 28, 24, 8, 128, 131072, 1e-5, 5e5, SCALED_BY_32),
}
MISTRAL = {
    "mistral_7b": (32000, 4096, 14336, 32, 32, 8, 128, 2048, 1e-5, 1e4, None),
    "mistral_7b_54592": (54592, 4096, 14336, 32, 32, 8, 128, 2048, 1e-5, 1e4, None),
}
GEMMA = {
    "gemma_2b": (256000, 2048, 16384, 18, 8, 1, 256, 8192, 1e-6),
    "gemma_7b": (256000, 3072, 24576, 28, 16, 16, 256, 8192, 1e-6),
}
OPEN_CABRITA = GEMMA | {"gemma_2b": (256000, 2048, 16384, 18, 8, 8, 256, 8192, 1e-6)}
OLMO = {
    "olmo_7b": (50304, 4096, 11008, 32, 32, 32, 128, 2048, None),
    "olmo_17_7b": (50304, 4096, 11008, 32, 32, 32, 128, 4096, 8),
}
GPTJ = {"gptj_6b": (50400, 4096, 16384, 28, 16, 16, 256, 2048, 64, 1e-5, "gelu_new")}
PRESETS = {
    Llama: (LLAMA_COLUMNS, LLAMA),
    Mistral: (LLAMA_COLUMNS, MISTRAL),
    Gemma: ((*COLUMNS, "rms_norm_eps"), GEMMA),
    GemmaUnderLlamaNames: ((*COLUMNS, "rms_norm_eps"), OPEN_CABRITA),
    Olmo: ((*COLUMNS, "clip_qkv"), OLMO),
    GptJ: ((*COLUMNS, "rotary_dim", "layer_norm_epsilon", "activation_function"), GPTJ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_preset(family):
    (columns, rows), training = PRESETS[family], family.training
    assert {training.preset_prefix + name: values for name, values in training.presets.items()} == {
        name: dict(zip(columns, row, strict=True)) for names, row in rows.items() for name in names.split()
    }


# Every key has a value of its own, so a trainer's settings show which keys it read.
IN_EVERY_TRAINER = {
    "vocab_size": 101,
    "hidden_size": 102,
    "intermediate_size": 103,
    "num_hidden_layers": 104,
    "num_attention_heads": 105,
    "bos_token_id": 106,
    "eos_token_id": 107,
    "pad_token_id": 108,
}
CONFIG = IN_EVERY_TRAINER | {
    "max_sequence_length": 1000,
    "max_position_embeddings": 2000,
    "rope_theta": 3000,
    "theta": 4000,
    "rms_norm_eps": 0.5,
    "num_key_value_heads": 5,
    "head_dim": 6,
    "clip_qkv": 7,
    "sliding_window": 8,
    "hidden_act": "gelu",
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "linear", "factor": 2},
}
KV, TIED, INTERLEAVED = (
    {"num_key_value_heads": 5},
    {"tie_word_embeddings": True},
    {"rope_layout": "interleaved"},
)
# For each trainer: its context, theta and eps, and its other settings.
TRAINERS = {
    (Llama, "EasyLM 2023"): (1000, 10_000, 0.5, INTERLEAVED | TIED),
    (Llama, "EasyLM 2024"): (2000, 10_000, 0.5, INTERLEAVED | KV),
    (Llama, "antra-tess's fork"): (2000, 3000, 0.5, INTERLEAVED | KV),
    (Llama, "Tulu"): (1000, 3000, 0.5, INTERLEAVED | KV | TIED),
    (Llama, "LWM"): (1000, 4000, 0.5, INTERLEAVED | TIED),
    (Llama, "ringattention"): (1000, 4000, 0.5, INTERLEAVED | TIED),
    (Mistral, "hxssgaa's fork"): (1000, 10_000, 0.5, INTERLEAVED | KV | TIED),
    (Gemma, "Gemma-EasyLM"): (2000, 10_000, 0.5, KV | TIED | {"head_dim": 6, "hidden_act": "gelu"}),
    (GemmaUnderLlamaNames, "Open Cabrita"): (1000, 10_000, 1e-6, TIED | {"hidden_act": "gelu_pytorch_tanh"}),
    (Olmo, "Tulu"): (1000, 10_000, 0.5, KV | TIED | {"clip_qkv": 7}),
}


def scripts_called(family, name):
    found = [script for script in family.training.scripts if script.name == name]
    assert found
    return found


def trained_with(script, config, flags=()):
    return {**script.fixes, **script.read(config, flags)}


@pytest.mark.parametrize(("family", "name"), TRAINERS)
def test_what_each_trainer_reads_and_fixes(family, name):
    context, theta, eps, others = TRAINERS[family, name]
    wanted = {"max_position_embeddings": context, "rope_theta": theta, "rms_norm_eps": eps}
    for script in scripts_called(family, name):
        assert trained_with(script, CONFIG) == IN_EVERY_TRAINER | wanted | {"rope_scaling": None} | others
        assert (script.model_type, script.fixes["rope_theta"]) == (family.model_type, 10_000)
        assert script.has_unknown_forks == name.startswith("EasyLM")


def test_gptjs_trainer_has_the_keys_of_transformers():
    own = {"rotary_dim": 6, "layer_norm_epsilon": 0.5, "activation_function": "relu"}
    config = {"n_embd": 1, "n_inner": 2, "n_layer": 3, "n_head": 4, "n_positions": 5, "hidden_size": 9}
    assert trained_with(*GptJ.training.scripts, config | own) == own | {
        "hidden_size": 1,
        "intermediate_size": 2,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 5,
    }


@pytest.mark.parametrize(
    ("keys", "flags", "wanted"),
    [
        ({"use_scaled_rope": True}, (), (SCALED_BY_8, 131072, "interleaved")),
        ({"use_scaled_rope": False}, (), (None, 1000, "interleaved")),
        ({"use_scaled_rope": True, "use_hf_rotary_emb": True}, (), (None, 1000, "half")),
        ({"use_scaled_rope": True, "use_hf_rotary_emb": False}, (), (SCALED_BY_8, 131072, "interleaved")),
        (
            {"use_scaled_rope": True},
            ("num_epochs", "llama.use_scaled_rope"),
            (SCALED_BY_8, 131072, "interleaved"),
        ),
        ({"use_scaled_rope": True}, ("num_epochs",), (None, 1000, "interleaved")),  # Before it had the key.
    ],
)
def test_tulus_rotary_keys(keys, flags, wanted):
    found = trained_with(scripts_called(Llama, "Tulu")[0], CONFIG | keys, flags)
    assert (found["rope_scaling"], found["max_position_embeddings"], found["rope_layout"]) == wanted


@pytest.mark.parametrize(
    ("kind", "original", "wanted"),
    [
        ("standard", 250, None),
        ("linear", 1000, None),
        ("linear", 250, {"rope_type": "linear", "factor": 4}),
        ("yarn", 500, {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 500}),
    ],
)
def test_ringattentions_interpolation(kind, original, wanted):
    config = CONFIG | {"pos_interpolation": kind, "orig_sequence_length": original}
    assert trained_with(*scripts_called(Llama, "ringattention"), config)["rope_scaling"] == wanted


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("lora_rank", "antra-tess's fork"),
        ("base_model", "EasyLM 2024"),
        ("pos_interpolation", "ringattention"),
        ("modality", "LWM"),
        ("param_scan_axis", "LWM"),
        ("num_epochs", "Tulu"),
        ("use_hf_rotary_emb", "Tulu"),
        ("use_scaled_rope", "Tulu"),
    ],
)
def test_the_keys_that_give_a_trainer_away(key, name):
    assert {script.name for script in Llama.training.scripts if key in script.marks} == {name}


@pytest.mark.parametrize(
    ("family", "vocab", "wanted"),
    [
        (Llama, 32000, [1, 2, None]),
        (Llama, 64256, [1, 2, None]),
        (Mistral, 54592, [1, 2, None]),
        (Llama, 128256, [128000, 128001, None]),
        (Llama, 128248, [128000, 128001, None]),  # Tulu's script has cut 8 tokens off.
        (Gemma, 256000, [2, 1, 0]),
        (Olmo, 50304, [50279, 50279, 1]),
        (GptJ, 50400, [50256, 50256, None]),
        *((family, 49152, [None, None, None]) for family in FAMILIES),
    ],
)
def test_the_token_ids_of_known_vocabularies(family, vocab, wanted):
    found = family.defaults_for(Sizes(vocab, 64, 96, 2, 64, 64))
    assert [found.get(f"{token}_token_id") for token in ("bos", "eos", "pad")] == wanted


@pytest.mark.parametrize(
    ("vocab", "hidden", "ffn", "layers", "is_open"),
    [
        (128256, 4096, 14336, 32, True),
        (32000, 2048, 8192, 16, True),
        (32000, 3072, 8192, 28, True),
        (32000, 4096, 14336, 32, False),
    ],
)
def test_the_shapes_that_leave_the_scaling_open(vocab, hidden, ffn, layers, is_open):
    sizes = Sizes(vocab, hidden, ffn, layers, hidden, hidden)
    assert ("rope_scaling" in Llama.unsafe_defaults(sizes)) == is_open


UNSCALED = {"rope_theta": 10_000, "rope_scaling": None}
OF_GEMMA = {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        (Llama, UNSCALED | {"rms_norm_eps": 1e-6}),
        (
            Mistral,
            UNSCALED | {"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_position_embeddings": 131072},
        ),
        (Gemma, UNSCALED | {"rms_norm_eps": 1e-6} | OF_GEMMA),
        (Olmo, UNSCALED | {"rms_norm_eps": 1e-5, "clip_qkv": None}),
        (GptJ, {"rotary_dim": 64, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}),
    ],
)
def test_what_transformers_assumes_where_a_config_is_silent(family, wanted):
    assert {**family.config_keys.defaults, **family.config_keys.fixed} == wanted
