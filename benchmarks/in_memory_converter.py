"""The baseline: EasyLM's method, written for this comparison.

It loads the whole checkpoint with flax, casts each weight with torch, and saves through
transformers. EasyLM's script also writes the weights to a temporary folder and loads them back
before it saves; this skips that round trip, so it is the faster of the two.

    python -m benchmarks.in_memory_converter CHECKPOINT PRESET OUTPUT
"""

from __future__ import annotations

import sys

import msgpack
import numpy as np
import torch
import transformers
from flax import serialization

from streamconv.llama import tensors
from streamconv.llama.presets import PRESETS


def main(checkpoint: str, preset: str, output: str) -> None:
    with open(checkpoint, "rb") as file:
        records = msgpack.Unpacker(file, read_size=80 * 2**20, max_buffer_size=0)
        params = {"/".join(key): serialization.from_bytes(None, value) for key, value in records}
    params = {
        name: torch.tensor(value.astype(np.float32), dtype=torch.float16) for name, value in params.items()
    }

    config = transformers.LlamaConfig(**PRESETS[preset])
    slots = [(role, layer) for layer in range(config.num_hidden_layers) for role in tensors.LAYER_ROLES]
    slots += [(role, None) for role in (tensors.EMBEDDING, tensors.FINAL_NORM, tensors.LM_HEAD)]
    state = {}
    for role, layer in slots:
        weight = params.pop(role.easylm_name(layer))
        weight = weight.T if role.transposed else weight
        if role.rotary:
            weight = (
                weight.reshape(-1, config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
            )
        state[role.hf_name(layer)] = weight.contiguous()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.load_state_dict(state, assign=True)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
