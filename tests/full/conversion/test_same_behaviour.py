"""A folder behaves as its source did: from folder to folder, and through a checkpoint and back with --base.

The token ids must be those that follow from the source's files. In all else on which transformers 4 and 5
agree about the source, the result must equal it.
tests/full/tokenizer/test_same_behaviour.py goes through many more tokenizers.
"""

import random
import shutil

import numpy as np
import pytest
import transformers

import streamconv
from streamconv.settings.generation import GENERATION_KEYS
from tests.support import DATA, config_of, edit, fill
from tests.support.behaviour import RELEASES, behaviours

ORIGINAL = {"original_max_position_embeddings": 16}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"
CONFIGS = [
    {"rope_theta": 50.0},
    {"rms_norm_eps": 0.01},
    {"rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}, "max_position_embeddings": 64},
    {
        "rope_scaling": {
            "type": "yarn",
            "factor": 2.0,
            "beta_fast": 4.0,
            "attention_factor": 1.3,
            "truncate": False,
        }
    },
    {
        "rope_scaling": {"rope_type": "longrope", "short_factor": [1.5] * 10, "long_factor": [3.0] * 10},
        **ORIGINAL,
    },
    {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        }
    },
    {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 8},
    {"use_cache": False},
    {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.2},
    {"attention_dropout": 0.1, "initializer_range": 0.5, "Own_Key": [1]},
    {"pad_token_id": 0},
    {"pad_token_id": -1},
    {"eos_token_id": [2, 4]},
    {"bos_token_id": 0, "eos_token_id": 1},
]
GENERATIONS = [
    None,
    {"bos_token_id": 1, "eos_token_id": 2},
    {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "_from_model_config": True},
    {"bos_token_id": 1, "eos_token_id": [2, 4], "do_sample": True, "top_p": 0.8, "max_new_tokens": 7},
    {"eos_token_id": 4, "num_beams": 2, "suppress_tokens": [9], "own": 1},
    {"pad_token_id": 2, "max_length": 99},
]
TOKENIZERS = [
    {"chat_template": TEMPLATE.replace("END", "\n")},
    {"chat_template": TEMPLATE.replace("END", "{{ eos_token }}")},
    {"chat_template": TEMPLATE.replace("END", "[/INST]")},
    {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "legacy": False},
    {"pad_token": "<unk>", "padding_side": "right"},
    {"eos_token": "[/INST]"},
    {"model_max_length": 77},
]
CASES = 40


def random_source(seed, plain, folder):
    rng = random.Random(seed)
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("streamconv.json", "generation_config.json"))
    for keys in (CONFIGS[seed % len(CONFIGS)], rng.choice(CONFIGS[:2] + CONFIGS[8:])):
        edit(folder / "config.json", **keys)
    for keys in rng.sample(TOKENIZERS, 2):
        edit(folder / "tokenizer_config.json", **keys)
    generation = rng.choice(GENERATIONS)
    return fill(folder, {"generation_config.json": generation} if generation else {})


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each seed: the source's folder, and each release's view of it and of both results."""
    root, folders = tmp_path_factory.mktemp("matrix"), []
    streamconv.convert(DATA / "sample", root / "plain", tokenizer=DATA / "sample/tokenizer.model")
    for seed in range(CASES):
        source = random_source(seed, root / "plain", root / f"{seed}/source")
        checkpoint = streamconv.to_easylm(source, root / f"{seed}/model.easylm").output
        results = [
            streamconv.convert(source, root / f"{seed}/direct"),
            streamconv.convert(checkpoint, root / f"{seed}/back", base=source),
        ]
        streamconv.verify(source, results[0].output)
        streamconv.verify(checkpoint, results[1].output)
        folders += [source, *(result.output for result in results)]
    seen = [behaviours(folders, release) for release in RELEASES]
    return [(folders[3 * seed], [each[3 * seed : 3 * seed + 3] for each in seen]) for seed in range(CASES)]


def same(key, one, other):
    return np.allclose(one, other, atol=1e-4) if key == "logits" and one and other else one == other


def as_set(ids):
    return set() if ids is None else set(ids) if isinstance(ids, list) else {ids}


def stated_ends(document):
    """BOS 0 with EOS 1 is a config class's default, which nobody chose."""
    is_default = (document.get("bos_token_id"), document.get("eos_token_id")) == (0, 1)
    return set() if is_default else as_set(document.get("eos_token_id"))


def expected_from_files(source, is_through_checkpoint):
    """What a result must show whatever its source shows, worked out from the source's files alone."""
    config, has_generation = config_of(source), (source / "generation_config.json").exists()
    generation = config_of(source, "generation_config.json") if has_generation else {}
    of_tokenizer = {{"</s>": 2, "[/INST]": 4}[config_of(source, "tokenizer_config.json")["eos_token"]]}
    ends = stated_ends(config) | stated_ends(generation)
    if is_through_checkpoint:  # The model may have been trained since, with the tokenizer's EOS.
        ends = generation_ends = ends | of_tokenizer
    else:
        ends = ends or of_tokenizer
        generation_ends = stated_ends(generation) or ends
    padding = None if config.get("pad_token_id") == -1 else config.get("pad_token_id")
    bias = None if config["model_type"] == "mistral" else False  # A Mistral has no biases to switch off.
    return {
        "config bos_token_id": 1,
        "config eos_token_id": ends,
        "config pad_token_id": padding,
        "config attention_bias": bias,
        "config mlp_bias": bias,
        "generation bos_token_id": 1,
        "generation eos_token_id": generation_ends,
        "generation pad_token_id": generation.get("pad_token_id", padding),
    }


@pytest.mark.parametrize("is_through_checkpoint", [False, True])
@pytest.mark.parametrize("seed", range(CASES))
def test_only_what_follows_from_the_source_differs(cases, seed, is_through_checkpoint):
    folder, (four, five) = cases[seed]
    expected = expected_from_files(folder, is_through_checkpoint)
    agreed = [key for key in four[0] if key in five[0] and same(key, four[0][key], five[0][key])]
    assert "logits" in agreed or "model_of fails" in four[0] | five[0]
    for source, direct, back in (four, five):
        result = back if is_through_checkpoint else direct
        assert not [key for key in result if key.endswith("fails")]
        for key, value in expected.items():
            assert (as_set(result[key]) if key.endswith("eos_token_id") else result.get(key)) == value, key
        for key in agreed:
            if key not in expected and not key.endswith("fails"):
                assert same(key, source[key], result.get(key)), (key, source[key], result.get(key))


def test_we_know_every_key_of_a_generation_config():
    theirs = transformers.GenerationConfig().to_dict().keys() | {"epsilon_cutoff"}
    others = {
        "use_cache",
        "output_attentions",
        "output_hidden_states",
        "_from_model_config",
        "transformers_version",
    }
    assert {key for key in theirs - GENERATION_KEYS - others if not key.endswith("_token_id")} == set()
