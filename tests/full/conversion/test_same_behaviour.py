"""A folder behaves as its source did: from folder to folder, and through a checkpoint and back with --base.

Wherever transformers 4 and 5 agree about the source, the result may differ only in what the command printed.
tests/full/tokenizer/test_same_behaviour.py goes through many more tokenizers.
"""

import random
import shutil

import numpy as np
import pytest
import transformers

import streamconv
from streamconv.settings.generation import GENERATION_KEYS
from tests.support import DATA, edit, fill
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
# A Mistral has no biases to switch off.
# Generation takes its token ids from the generation config, and the command prints those of config.json.
NOT_BEHAVIOUR = (
    "_bias",
    "transformers_version",
    "config eos_token_id",
    "config bos_token_id",
    "config pad_token_id",
)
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
    """For each seed: each release's view of the source and of both results, and the notes on those."""
    root, folders, notes = tmp_path_factory.mktemp("matrix"), [], []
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
        notes.append([" ".join(result.notes) for result in results])
    seen = [behaviours(folders, release) for release in RELEASES]
    return [([each[3 * seed : 3 * seed + 3] for each in seen], notes[seed]) for seed in range(CASES)]


def same(key, one, other):
    return np.allclose(one, other, atol=1e-4) if key == "logits" and one and other else one == other


@pytest.mark.parametrize("seed", range(CASES))
def test_only_what_was_printed_differs(cases, seed):
    (four, five), notes = cases[seed]
    agreed = [key for key in four[0] if key in five[0] and same(key, four[0][key], five[0][key])]
    assert "logits" in agreed or "model_of fails" in four[0] | five[0]
    for source, *results in (four, five):
        for result, printed in zip(results, notes, strict=True):
            assert not [key for key in result if key.endswith("fails") and key not in source]
            for key in agreed:
                if not key.endswith((*NOT_BEHAVIOUR, "fails")) and not same(
                    key, source[key], result.get(key)
                ):
                    assert key.startswith("generation ") and key.split()[1] in printed, (
                        key,
                        source[key],
                        result.get(key),
                    )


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
