"""The baselines: EasyLM's method in each direction, and the usual ways with transformers and peft.

Each holds the whole model. The first two go through flax as well. EasyLM's export script also writes
the weights to a temporary folder and loads them back before it saves; this skips that, so it is the faster.

    python -m benchmarks.in_memory_converter to-hf CHECKPOINT FOLDER PRESET
    python -m benchmarks.in_memory_converter to-easylm FOLDER CHECKPOINT
    python -m benchmarks.in_memory_converter to-fp16 FOLDER OUTPUT
    python -m benchmarks.in_memory_converter merge PEFT_FOLDER OUTPUT BASE
"""

from __future__ import annotations

import sys

import msgpack
import numpy as np
import torch
import transformers
from ml_dtypes import bfloat16

from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM, HF, places
from streamconv.families.rules import SCORE_HEAD


def _weights(config: transformers.LlamaConfig) -> list:
    return [
        (rule, layer) for rule, layer in places(Llama, config.num_hidden_layers) if rule.role != SCORE_HEAD
    ]


def to_hf(checkpoint: str, output: str, preset: str) -> None:
    from flax import serialization  # Here, so that the other baselines are not timed importing jax.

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
    from flax import serialization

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


def to_fp16(folder: str, output: str) -> None:
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).save_pretrained(output)


def merge(adapter: str, output: str, base: str) -> None:
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    {"to-hf": to_hf, "to-easylm": to_easylm, "to-fp16": to_fp16, "merge": merge}[sys.argv[1]](*sys.argv[2:])
