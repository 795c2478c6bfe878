"""Adapters in PEFT, on their converted bases, against the logits of the forks' Flax models."""

import numpy as np
import peft
import pytest
import torch
import transformers

import streamconv
from tests.support import DATA, flax_logits
from tests.support.checkpoints import load, save


@pytest.mark.parametrize("fixture", ["lora_adapter", "mistral_lora"])
def test_peft_gives_the_flax_logits(tmp_path, out, fixture):
    streamconv.convert(DATA / fixture, out, adapter=True)
    if fixture == "lora_adapter":
        base, metadata = DATA / fixture / "base", DATA / fixture / "checkpoint_40/metadata.pkl"
    else:
        whole = load(next((DATA / fixture).glob("streaming_params*")))
        base = save(tmp_path / "kernels", {name: whole[name] for name in whole if "lora" not in name})
        metadata = next((DATA / fixture).glob("metadata*"))
    streamconv.convert(base, tmp_path / "base", metadata=metadata)
    flax = flax_logits(fixture)

    def error_of(model):
        return np.abs(logits_of(model, torch.tensor(flax["ids"])) - flax["logits"]).max()

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    assert error_of(model) > 0.1
    assert error_of(peft.PeftModel.from_pretrained(model, out)) < 1e-4


def test_autopeft_finds_the_base(tmp_path, out):
    run = DATA / "lora_adapter/checkpoint_40"
    streamconv.convert(DATA / "lora_adapter/base", tmp_path / "base", metadata=run / "metadata.pkl")
    streamconv.convert(run, out, adapter=True, base=tmp_path / "base")
    flax = flax_logits("lora_adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert np.abs(logits_of(model, torch.tensor(flax["ids"])) - flax["logits"]).max() < 1e-4


def logits_of(model, ids):
    with torch.no_grad():
        return model.eval()(ids).logits.numpy()


BASES = {
    "gqa": "q_proj",
    "tied": "q_proj",
    "mistral": "k_proj",
    "gemma": "v_proj",
    "olmo": "up_proj",
    "gptj": "fc_in",
}
ADAPTERS = {
    "plain": {},
    "rslora": {"use_rslora": True, "target_modules": "all-linear"},
    "patterns": {
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 2, r"1\.\w+\.q_proj": 7},
        "alpha_pattern": {"v_proj": 50, "q_proj": 1.5},
    },
    "one layer": {"layers_to_transform": [1], "init_lora_weights": "gaussian"},
    "embedding": {"target_modules": ["EMBEDDING", "q_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "both, resized": {"target_modules": ["EMBEDDING", "lm_head", "k_proj"], "added": 3},
    "saved embedding": {"modules_to_save": ["EMBEDDING"]},
    "saved head and others": {
        "modules_to_save": ["lm_head", "o_proj", "input_layernorm", "ln_1"],
        "bias": "all",
    },
    "saved, resized": {"modules_to_save": ["EMBEDDING", "lm_head"], "added": 5},
    "only resized": {"added": 2, "safe_serialization": False},
    "embedding, resized": {"target_modules": ["EMBEDDING"], "added": 2},
    "saved queries": {"modules_to_save": ["q_proj"], "target_modules": ["k_proj"]},
}


def trained_adapter(
    base, folder, added=0, safe_serialization=True, auto=transformers.AutoModelForCausalLM, **config
):
    torch.manual_seed(0)
    labels = {"num_labels": 1} if config.get("task_type") == "SEQ_CLS" else {}
    model = auto.from_pretrained(base, dtype=torch.float32, **labels)
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added)
    embedding = "wte" if model.config.model_type == "gptj" else "embed_tokens"
    for key in {"target_modules", "modules_to_save"} & config.keys():
        if isinstance(config[key], list):
            config[key] = [name.replace("EMBEDDING", embedding) for name in config[key]]
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("fixture", BASES)
def test_a_merge_gives_the_logits_that_the_adapter_gave_in_training(tmp_path, out, fixture, kind):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    streamconv.convert(DATA / fixture, base)
    trained = trained_adapter(base, adapter, **{"target_modules": [BASES[fixture]]} | ADAPTERS[kind])
    ids = torch.arange(trained.config.vocab_size - 20, trained.config.vocab_size)[None]

    # transformers has filled the rows that peft did not save with the mean of the others.
    settings = {"vocab_size": trained.config.vocab_size} if kind == "embedding, resized" else {}
    settings |= {"tie_word_embeddings": False} if fixture == "gemma" else {}
    streamconv.convert(adapter, out, base=base, settings=settings)
    merged = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert np.abs(logits_of(merged, ids) - logits_of(trained, ids)).max() < 1e-3
    streamconv.verify(adapter, out, base=base)

    # The base as a checkpoint has its rotary rows in another order, and the result goes there too.
    checkpoint = streamconv.to_easylm(
        adapter, tmp_path / "merged.easylm", base=DATA / fixture, settings=settings
    ).output
    streamconv.verify(adapter, checkpoint, base=DATA / fixture)
    streamconv.convert(checkpoint, tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert np.abs(logits_of(again, ids) - logits_of(trained, ids)).max() < 1e-3


@pytest.mark.parametrize("fixture", ["gqa", "tied"])
def test_a_reward_models_adapter(tmp_path, out, fixture):
    base, adapter, auto = (
        tmp_path / "base",
        tmp_path / "adapter",
        transformers.AutoModelForSequenceClassification,
    )
    streamconv.convert(DATA / fixture, base)
    trained, ids = trained_adapter(base, adapter, auto=auto, task_type="SEQ_CLS"), torch.arange(5, 25)[None]
    streamconv.convert(adapter, out, base=base)
    assert np.abs(logits_of(auto.from_pretrained(out), ids) - logits_of(trained, ids)).max() < 1e-4
    streamconv.verify(adapter, out, base=base)


@pytest.mark.parametrize("config", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"lora_bias": True}])
def test_other_mathematics_is_refused_by_name(tmp_path, out, config):
    streamconv.convert(DATA / "gptj", tmp_path / "base")
    trained_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["fc_in"], **config)
    with pytest.raises(streamconv.InputError, match=next(iter(config))):
        streamconv.convert(tmp_path / "adapter", out, base=tmp_path / "base")
