"""config.json and generation_config.json, in a form that transformers 4.31 to 5 all read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamconv.formats.dtypes import DType
from streamconv.llama.resolve import TOKEN_KEYS
from streamconv.llama.tensors import REWARD_MODEL


def model_config(settings: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    config = {key: value for key, value in settings.items() if key != "rope_layout"}
    config |= {
        "model_type": "llama",
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "torch_dtype": dtype.label,
        "use_cache": True,
    }
    if settings["architectures"] == [REWARD_MODEL]:
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return dict(sorted(config.items()))


def generation_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in TOKEN_KEYS if settings.get(key) is not None}
