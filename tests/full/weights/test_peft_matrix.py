"""The embedding and the head under every way in which peft can train them."""

import itertools

import numpy as np
import peft
import pytest
import torch
import transformers

import streamconv
from tests.full.weights.test_peft import logits_of
from tests.support import DATA, config_of

TREATMENTS = ("frozen", "adapted", "saved")
TOKENS = (None, "list", "mapping", "both", "other rows")
CASES = list(
    itertools.product(("gqa", "tied", "gemma"), (0, 4, -4), TREATMENTS, TREATMENTS, (False, True), TOKENS)
)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for fixture in ("gqa", "tied", "gemma"):
        streamconv.convert(DATA / fixture, folder / fixture)
    return folder


def train(base, resize, embedding, head, ensures_tying, tokens):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    vocab = model.config.vocab_size + resize
    model.resize_token_embeddings(vocab, mean_resizing=False)
    treated = {"embed_tokens": embedding, "lm_head": head}
    ids = [vocab - 2, vocab - 9]
    indices = {
        "list": ids,
        "mapping": {"embed_tokens": ids},
        "both": {"embed_tokens": ids, "lm_head": ids},
        "other rows": {"embed_tokens": ids, "lm_head": [vocab - 1]},
    }
    config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        task_type="CAUSAL_LM",
        target_modules=["q_proj", *(name for name in treated if treated[name] == "adapted")],
        modules_to_save=[name for name in treated if treated[name] == "saved"] or None,
        ensure_weight_tying=ensures_tying,
        trainable_token_indices=indices.get(tokens),
    )
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    ids = torch.arange(vocab - 16, vocab)[None]
    return model, ids, logits_of(model, ids)


def matrices_are_equal(model):
    """As the trained model computes them, by giving its embedding and its head every unit vector."""
    with torch.no_grad():
        module = model.get_input_embeddings()
        scale = model.config.hidden_size**0.5 if model.config.model_type == "gemma" else 1
        embedding = module(torch.arange(model.config.vocab_size)) / scale
        return torch.allclose(
            embedding, model.get_output_embeddings()(torch.eye(model.config.hidden_size)).T, atol=1e-5
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", range(8))
def test_each_case_gives_the_trained_logits_or_is_refused_for_a_true_reason(bases, tmp_path, group):
    compared = 0
    for number, (fixture, *case) in enumerate(CASES[group::8]):
        base, adapter, out = bases / fixture, tmp_path / f"adapter{number}", tmp_path / f"out{number}"
        try:
            trained, ids, wanted = train(base, *case)
            trained.save_pretrained(adapter)
        except (ValueError, TypeError, AttributeError):  # peft itself does not allow this mixture.
            continue
        is_tied = fixture != "gqa" and matrices_are_equal(trained)
        settings = {"tie_word_embeddings": False} if fixture == "gemma" and not is_tied else {}
        if settings:
            with pytest.raises(streamconv.InputError, match=r"--set tie_word_embeddings=false|new rows"):
                streamconv.convert(adapter, out, base=base)
        try:
            streamconv.convert(adapter, out, base=base, settings=settings)
        except streamconv.InputError as error:
            assert "not known what the new rows were" in str(error), (fixture, case)
            assert_peft_cannot_restore_it(base, adapter, ids, wanted, (fixture, case))
            continue
        merged = transformers.AutoModelForCausalLM.from_pretrained(out)
        found = logits_of(merged, ids)
        assert found.shape == wanted.shape and np.abs(found - wanted).max() < 1e-3, (fixture, case)
        assert config_of(out)["tie_word_embeddings"] == is_tied, (fixture, case)
        streamconv.verify(adapter, out, base=base)
        compared += 1
    assert compared >= 10


def assert_peft_cannot_restore_it(base, adapter, ids, wanted, case):
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(wanted.shape[-1], mean_resizing=False)
    assert np.abs(logits_of(peft.PeftModel.from_pretrained(model, adapter), ids) - wanted).max() > 1e-3, case
