"""The model sizes that EasyLM and its forks know by name."""

from __future__ import annotations

from typing import Any

from streamconv.errors import UsageError

LLAMA3_VOCAB = 128_256
LLAMA31 = {
    "max_position_embeddings": 131_072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def _preset(
    vocab: int, hidden: int, ffn: int, layers: int, heads: int, eps: float, **other: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": hidden // heads,
        "rms_norm_eps": eps,
        "rope_theta": 10_000.0,
        "rope_scaling": None,
        "max_position_embeddings": 2048,
        **other,
    }


_AHMA = {
    "small": _preset(64_256, 768, 3072, 12, 12, 1e-6),
    "medium": _preset(64_256, 1024, 4096, 24, 16, 1e-6),
    "large": _preset(64_256, 1536, 6144, 24, 16, 1e-6),
    "xlarge": _preset(64_256, 2048, 8192, 24, 32, 1e-6),
    "1b": _preset(64_256, 2048, 5504, 22, 16, 1e-6),
    "3b": _preset(64_256, 3200, 8640, 26, 32, 1e-6),
    "7b": _preset(64_256, 4096, 11008, 32, 32, 1e-6),
    "13b": _preset(64_256, 5120, 13824, 40, 40, 1e-6),
    "30b": _preset(64_256, 6656, 17920, 60, 52, 1e-6),
    "65b": _preset(64_256, 8192, 22016, 80, 64, 1e-5),
}
_LLAMA2 = {"max_position_embeddings": 4096}
_LLAMA3 = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "rope_theta": 500_000.0}

PRESETS: dict[str, dict[str, Any]] = {
    **_AHMA,
    **{f"llama_{name}": {**_AHMA[name], "vocab_size": 32_000} for name in _AHMA if name.endswith("b")},
    "debug": _preset(32_000, 128, 256, 2, 4, 1e-6),
    "llama2_7b": _preset(32_000, 4096, 11008, 32, 32, 1e-5, **_LLAMA2),
    "llama2_13b": _preset(32_000, 5120, 13824, 40, 40, 1e-5, **_LLAMA2),
    "llama2_70b": _preset(32_000, 8192, 28672, 80, 64, 1e-5, **_LLAMA2, num_key_value_heads=8),
    "llama3_8b": _preset(LLAMA3_VOCAB, 4096, 14336, 32, 32, 1e-5, **_LLAMA3),
    "llama3_70b": _preset(LLAMA3_VOCAB, 8192, 28672, 80, 64, 1e-5, **_LLAMA3),
}
PRESETS |= {f"llama31_{size}": PRESETS[f"llama3_{size}"] | LLAMA31 for size in ("8b", "70b")}


def preset_name(typed: str) -> str:
    name = typed.strip().lower().replace("-", "_").replace(".", "")
    if name not in PRESETS:
        raise UsageError(f"there is no preset {typed!r}; choose from {', '.join(PRESETS)}")
    return name
