"""Every registered family loads in transformers, and computes there what `score` does."""

import numpy as np
import pytest
import torch
import transformers

import streamconv
from tests.support.families import WITH_QWEN2, Qwen2, registered, tiny_checkpoint

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


def logits_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize("family", WITH_QWEN2, ids=lambda family: family.__name__)
def test_its_shapes_load_and_its_logits_are_ours(tmp_path, out, family):
    with registered(family):
        _, settings = tiny_checkpoint(family, tmp_path / "model")
        activation = {"hidden_act": "gelu_pytorch_tanh"} if "hidden_act" in family.specs() else {}
        streamconv.convert(tmp_path / "model", out, settings=settings | activation)
        ours = streamconv.score(out, ids=IDS, keep_logits=True).logits
    assert np.abs(logits_in_transformers(out) - ours).max() < 1e-3


def test_a_rotary_bias_is_reordered_with_its_matrix(tmp_path, out):
    """The oracle is the model as EasyLM computes it, with each two neighbours turning as a complex number."""
    with registered(Qwen2):
        params, settings = tiny_checkpoint(Qwen2, tmp_path / "model")
        streamconv.convert(tmp_path / "model", out, settings=settings)
    turns = np.exp(1j * np.outer(range(len(IDS)), 10_000.0 ** (-np.arange(0, 64, 2) / 64)))[:, None]

    def normed(state, name):
        return state / np.sqrt((state**2).mean(-1, keepdims=True) + 1e-6) * params[f"{name}/kernel"]

    state = params["transformer/wte/embedding"][IDS].astype("f8")
    for layer in ("transformer/h/0", "transformer/h/1"):
        given = normed(state, f"{layer}/attention_norm")
        query, key, value = (
            (given @ params[f"{layer}/attention/{name}/kernel"] + params[f"{layer}/attention/{name}/bias"])
            .reshape(len(IDS), 2, 64)
            for name in ("wq", "wk", "wv")
        )  # fmt: skip
        query, key = ((part.view("c16") * turns).view("f8") for part in (query, key))
        scores = np.einsum("qhd,khd->hqk", query, key) / 8
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), value)
        state = state + mixed.reshape(len(IDS), -1) @ params[f"{layer}/attention/wo/kernel"]
        given = normed(state, f"{layer}/ffn_norm")
        gate, up = (given @ params[f"{layer}/feed_forward/{name}/kernel"] for name in ("w1", "w3"))
        state = state + (gate / (1 + np.exp(-gate)) * up) @ params[f"{layer}/feed_forward/w2/kernel"]
    wanted = normed(state, "transformer/ln_f") @ params["lm_head/kernel"]
    assert np.abs(logits_in_transformers(out) - wanted).max() < 1e-3
