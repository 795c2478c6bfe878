"""The names in a Hugging Face model folder, and which of them loaders take for weights."""

from __future__ import annotations

import re

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# transformers loads the first of these that exists.
ENTRY_POINTS = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")

_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin")


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def is_weight_file(name: str) -> bool:
    """flax_model.msgpack does not count: it may be someone's source, and never wins over ours."""
    return name in ENTRY_POINTS or bool(_SHARD.fullmatch(name))
