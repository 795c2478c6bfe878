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
        with torch.no_grad():
            return np.abs(model(torch.tensor(flax["ids"])).logits.numpy() - flax["logits"]).max()

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    assert error_of(model) > 0.1
    assert error_of(peft.PeftModel.from_pretrained(model, out)) < 1e-4
