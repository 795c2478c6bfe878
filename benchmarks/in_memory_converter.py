"""The baseline: EasyLM's method in each direction, written for this comparison.

It holds the whole model, and goes through flax, torch and transformers. EasyLM's export script also writes
the weights to a temporary folder and loads them back before it saves; this skips that, so it is the faster.

    python -m benchmarks.in_memory_converter to-hf CHECKPOINT FOLDER PRESET
    python -m benchmarks.in_memory_converter to-easylm FOLDER CHECKPOINT
"""

from __future__ import annotations

import sys

import msgpack
import numpy as np
import torch
import transformers
from flax import serialization
from ml_dtypes import bfloat16

from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM, HF, places
from streamconv.families.rules import SCORE_HEAD


def _weights(config: transformers.LlamaConfig) -> list:
    return [
        (rule, layer) for rule, layer in places(Llama, config.num_hidden_layers) if rule.role != SCORE_HEAD
    ]


def to_hf(checkpoint: str, output: str, preset: str) -> None:
    with open(checkpoint, "rb") as file:
        records = msgpack.Unpacker(file, read_size=80 * 2**20, max_buffer_size=0)
        params = {"/".join(key): serialization.from_bytes(None, value) for key, value in records}
    params = {
        name: torch.tensor(value.astype(np.float32), dtype=torch.float16) for name, value in params.items()
    }

    config, state = transformers.LlamaConfig(**Llama.training.presets[preset]), {}
    for rule, layer in _weights(config):
        weight = params.pop(EASYLM.name_of(rule, layer))
        weight = weight.T if rule.transposed else weight
        if rule.rotary:
            weight = (
                weight.reshape(-1, config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
            )
        state[HF.name_of(rule, layer)] = weight.contiguous()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.load_state_dict(state, assign=True)
    model.save_pretrained(output)


def to_easylm(folder: str, output: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    state = model.state_dict()
    with open(output, "wb") as file:
        for rule, layer in _weights(model.config):
            weight = state[HF.name_of(rule, layer)]
            if rule.rotary:
                weight = (
                    weight.reshape(-1, 2, model.config.head_dim // 2, weight.shape[1])
                    .transpose(1, 2)
                    .flatten(0, 2)
                )
            value = (weight.T if rule.transposed else weight).numpy().astype(bfloat16)
            file.write(msgpack.packb((EASYLM.name_of(rule, layer).split("/"), serialization.to_bytes(value))))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    {"to-hf": to_hf, "to-easylm": to_easylm}[sys.argv[1]](*sys.argv[2:])
