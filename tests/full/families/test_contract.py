"""Every registered family loads in transformers, and computes there what `score` does."""

import numpy as np
import pytest
import torch
import transformers

import streamconv
from streamconv.families import FAMILIES
from tests.support.families import tiny_checkpoint

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


def logits_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_its_shapes_load_and_its_logits_are_ours(tmp_path, out, family):
    _, settings = tiny_checkpoint(family, tmp_path / "model")
    activation = {"hidden_act": "gelu_pytorch_tanh"} if "hidden_act" in family.specs() else {}
    streamconv.convert(tmp_path / "model", out, settings=settings | activation)
    ours = streamconv.score(out, ids=IDS, keep_logits=True).logits
    assert np.abs(logits_in_transformers(out) - ours).max() < 1e-3
