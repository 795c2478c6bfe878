"""LLaMA 1 to 3.3."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamconv.families import family, llama_scripts, values
from streamconv.families.family import Anatomy, Computation, ConfigKeys, Model, Training, setting
from streamconv.families.llama_scripts import EASYLM_THETA, LLAMA31, LLAMA31_SCALING
from streamconv.families.rules import (
    ATTENTION_NORM,
    ATTENTION_OUT,
    DOWN,
    EMBEDDING,
    FFN_NORM,
    FINAL_NORM,
    GATE,
    KEY,
    LAYER,
    LM_HEAD,
    QUERY,
    SCORE_HEAD,
    UP,
    VALUE,
    Role,
    Rule,
    Sizes,
)
from streamconv.families.train_script import Values

_LLAMA3_VOCAB = 128_256
# Fine-tuning adds tokens and pads the embedding, and Tulu's import script cuts the last 8 tokens off.
_LLAMA3_VOCABS = range(_LLAMA3_VOCAB - 8, 131_072)
_LLAMA3_PADDING = 128_255  # A reserved token, which Tulu pads with.
# The sentencepiece vocabularies of LLaMA, OpenLLaMA and Mistral, of hxssgaa's Mistral, and of Ahma.
_SENTENCEPIECE_VOCABS = (*range(32_000, 33_025), 54_592, 64_256)
# Llama 3.2's two models, by their hidden size, feed-forward size and layers.
_LLAMA32_SHAPES = ((2048, 8192, 16), (3072, 8192, 28))
LLAMA32 = LLAMA31 | {"rope_scaling": LLAMA31_SCALING | {"factor": 32.0}}


def layer_rule(role: Role, easylm: str, hf: str, *axes: str) -> Rule:
    """A layer's matrix or norm. EasyLM took the names within a layer from Meta."""
    return Rule(
        role,
        f"transformer/h/{LAYER}/{easylm}/kernel",
        f"model.layers.{LAYER}.{hf}.weight",
        axes,
        transposed=len(axes) == 2,
        meta=f"layers.{LAYER}.{easylm.replace('/', '.')}.weight",
    )


RULES = (
    Rule(
        EMBEDDING,
        "transformer/wte/embedding",
        "model.embed_tokens.weight",
        ("vocab", "hidden"),
        meta="tok_embeddings.weight",
    ),
    Rule(FINAL_NORM, "transformer/ln_f/kernel", "model.norm.weight", ("hidden",), meta="norm.weight"),
    layer_rule(QUERY, "attention/wq", "self_attn.q_proj", "hidden", "query_width"),
    layer_rule(KEY, "attention/wk", "self_attn.k_proj", "hidden", "kv_width"),
    layer_rule(VALUE, "attention/wv", "self_attn.v_proj", "hidden", "kv_width"),
    layer_rule(ATTENTION_OUT, "attention/wo", "self_attn.o_proj", "query_width", "hidden"),
    layer_rule(GATE, "feed_forward/w1", "mlp.gate_proj", "hidden", "ffn"),
    layer_rule(DOWN, "feed_forward/w2", "mlp.down_proj", "ffn", "hidden"),
    layer_rule(UP, "feed_forward/w3", "mlp.up_proj", "hidden", "ffn"),
    layer_rule(ATTENTION_NORM, "attention_norm", "input_layernorm", "hidden"),
    layer_rule(FFN_NORM, "ffn_norm", "post_attention_layernorm", "hidden"),
    Rule(
        LM_HEAD,
        "lm_head/kernel",
        "lm_head.weight",
        ("hidden", "vocab"),
        transposed=True,
        optional=True,
        tied_to=EMBEDDING,
        meta="output.weight",
    ),
    Rule(SCORE_HEAD, "score/kernel", "score.weight", ("hidden", 1), transposed=True, optional=True),
)


def preset(vocab: int, hidden: int, ffn: int, layers: int, heads: int, eps: float, **other: Any) -> Values:
    usual = {"rms_norm_eps": eps, "rope_theta": EASYLM_THETA, "rope_scaling": None}
    return family.preset(vocab, hidden, ffn, layers, heads, **usual | other)


_AHMA = {
    "small": preset(64_256, 768, 3072, 12, 12, 1e-6),
    "medium": preset(64_256, 1024, 4096, 24, 16, 1e-6),
    "large": preset(64_256, 1536, 6144, 24, 16, 1e-6),
    "xlarge": preset(64_256, 2048, 8192, 24, 32, 1e-6),
    "1b": preset(64_256, 2048, 5504, 22, 16, 1e-6),
    "3b": preset(64_256, 3200, 8640, 26, 32, 1e-6),
    "7b": preset(64_256, 4096, 11008, 32, 32, 1e-6),
    "13b": preset(64_256, 5120, 13824, 40, 40, 1e-6),
    "30b": preset(64_256, 6656, 17920, 60, 52, 1e-6),
    "65b": preset(64_256, 8192, 22016, 80, 64, 1e-5),
}
_LLAMA2 = {"max_position_embeddings": 4096}
_LLAMA3 = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "rope_theta": 500_000.0}
_PRESETS = {
    **_AHMA,
    **{f"llama_{name}": {**_AHMA[name], "vocab_size": 32_000} for name in _AHMA if name.endswith("b")},
    "debug": preset(32_000, 128, 256, 2, 4, 1e-6),
    "llama2_7b": preset(32_000, 4096, 11008, 32, 32, 1e-5, **_LLAMA2),
    "llama2_13b": preset(32_000, 5120, 13824, 40, 40, 1e-5, **_LLAMA2),
    "llama2_70b": preset(32_000, 8192, 28672, 80, 64, 1e-5, **_LLAMA2, num_key_value_heads=8),
    "llama3_8b": preset(_LLAMA3_VOCAB, 4096, 14336, 32, 32, 1e-5, **_LLAMA3),
    "llama3_70b": preset(_LLAMA3_VOCAB, 8192, 28672, 80, 64, 1e-5, **_LLAMA3),
    "llama31_8b": preset(_LLAMA3_VOCAB, 4096, 14336, 32, 32, 1e-5, **_LLAMA3 | LLAMA31),
    "llama31_70b": preset(_LLAMA3_VOCAB, 8192, 28672, 80, 64, 1e-5, **_LLAMA3 | LLAMA31),
    "llama32_1b": preset(_LLAMA3_VOCAB, 2048, 8192, 16, 32, 1e-5, **_LLAMA3 | LLAMA32),
    "llama32_3b": preset(_LLAMA3_VOCAB, 3072, 8192, 28, 24, 1e-5, **_LLAMA3 | LLAMA32),
    "llama31_405b": preset(
        _LLAMA3_VOCAB, 16384, 53248, 126, 128, 1e-5, **_LLAMA3 | LLAMA31 | {"num_key_value_heads": 16}
    ),
}
_TULU_NAMES = {
    "70b": "llama2_70b",
    "8b3": "llama3_8b",
    "70b3": "llama3_70b",
    "8b31": "llama31_8b",
    "70b31": "llama31_70b",
    "405b31": "llama31_405b",
}


@dataclass(frozen=True, kw_only=True)
class Llama(Model):
    title = "LLaMA"
    model_type = "llama"
    class_prefix = "Llama"
    anatomy = Anatomy(RULES, vision=("transformer/vte/embedding", "vision_head/kernel"))
    config_keys = ConfigKeys(
        names={"rope_layout": None},
        constants={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "rope_scaling": None},
    )
    training = Training(
        scripts=llama_scripts.SCRIPTS,
        presets=_PRESETS | {tulu: _PRESETS[name] for tulu, name in _TULU_NAMES.items()},
        unties=True,  # Upstream's model cannot run tied.
    )

    rms_norm_eps: float = setting(values.positive)
    rope_theta: float = setting(values.positive)
    rope_scaling: Values | None = setting(values.rope_scaling, None)
    rope_layout: str = setting(values.one_of("interleaved", "half"), "interleaved")

    @property
    def interleaved(self) -> bool:
        return self.rope_layout == "interleaved"

    def computation(self) -> Computation:
        return Computation(self.rms_norm_eps, self.rope_theta, rope_scaling=self.rope_scaling)

    @classmethod
    def defaults_for(cls, sizes: Sizes) -> Values:
        if sizes.vocab in _LLAMA3_VOCABS:
            return {"bos_token_id": 128_000, "eos_token_id": 128_001}
        return {"bos_token_id": 1, "eos_token_id": 2} if sizes.vocab in _SENTENCEPIECE_VOCABS else {}

    @classmethod
    def unsafe_defaults(cls, sizes: Sizes) -> Mapping[str, str]:
        has_llama3_vocab = _LLAMA3_VOCABS.start <= sizes.vocab <= _LLAMA3_VOCABS.stop
        if has_llama3_vocab or (sizes.hidden, sizes.ffn, sizes.layers) in _LLAMA32_SHAPES:
            return {"rope_scaling": "Llama 3 has no rope scaling (null), while 3.1 and later have"}
        return {}

    @classmethod
    def unlikely_tokens(cls, vocab: int) -> tuple[tuple[int, int], ...]:
        return ((0, 1), (1, 2)) if vocab in _LLAMA3_VOCABS else ((0, 1),)

    @classmethod
    def read_trainer_keys(cls, config: Values) -> dict[str, Any]:
        found = super().read_trainer_keys(config) | dict(llama_scripts.tulu_rope(config))
        found |= llama_scripts.interpolation(config)
        return found | ({} if config.get("theta") is None else {"rope_theta": config["theta"]})

    def why_unloadable(self) -> str | None:
        if self.num_attention_heads * self.head_dim == self.hidden_size:
            return None
        return (
            f"its head size is {self.head_dim}, and every {self.title} trainer takes that to be "
            f"hidden_size / num_attention_heads, here {self.hidden_size / self.num_attention_heads:g}"
        )

    def trainer_config(self) -> dict[str, Any]:
        return super().trainer_config() | {
            "use_scaled_rope": self.rope_scaling == LLAMA31_SCALING,
            "use_hf_rotary_emb": not self.interleaved,
            "theta": self.rope_theta,
            "scan_layers": False,
        }

    def padding_for_training(self) -> int:
        if self.pad_token_id is None and self.vocab_size in _LLAMA3_VOCABS:
            return min(_LLAMA3_PADDING, self.vocab_size - 1)
        return super().padding_for_training()
