"""LLaMA 1 to 3.1, as upstream EasyLM (2023 and 2024), Tulu, LWM and the LoRA fork train it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from streamconv.errors import InputError, Remedy
from streamconv.families import family, values
from streamconv.families.family import Computation, Model, Question, RunFacts, Trainer, Values, setting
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
)

# Upstream's 2024 model trains with this whatever its config says; the 2023 model has no other.
EASYLM_THETA = 10_000.0
# The fields of upstream's config that describe the model. transformers has the same names for them.
UPSTREAM_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_theta",
)
_LLAMA3_VOCAB = 128_256
_LLAMA3_PADDED = range(_LLAMA3_VOCAB, _LLAMA3_VOCAB + 1025)
_LLAMA31_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA31 = {"max_position_embeddings": 131_072, "rope_scaling": _LLAMA31_SCALING}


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
    "llama31_8b": preset(_LLAMA3_VOCAB, 4096, 14336, 32, 32, 1e-5, **_LLAMA3 | _LLAMA31),
    "llama31_70b": preset(_LLAMA3_VOCAB, 8192, 28672, 80, 64, 1e-5, **_LLAMA3 | _LLAMA31),
    "llama31_405b": preset(
        _LLAMA3_VOCAB, 16384, 53248, 126, 128, 1e-5, **_LLAMA3 | _LLAMA31 | {"num_key_value_heads": 16}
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


def _theta_question(stated: float) -> Question:
    return Question(
        f"has rope_theta {stated:.10g}, but upstream EasyLM of 2024 ignores that setting and trains with "
        f"{EASYLM_THETA:.0f}, while some forks honour it. The files do not say which ran",
        (
            Remedy({"rope_theta": f"{EASYLM_THETA:.0f}"}, "for upstream"),
            Remedy({"rope_theta": f"{stated:.10g}"}, "for such a fork"),
        ),
        "If unsure, convert with either and compare them with `streamconv score --set rope_theta=...`",
    )


@dataclass(frozen=True, kw_only=True)
class Llama(Model):
    title = "LLaMA"
    model_type = "llama"
    class_prefix = "Llama"
    trainer = "EasyLM 2024"
    rules = RULES
    presets: ClassVar[Mapping[str, Values]] = _PRESETS | {
        tulu: _PRESETS[name] for tulu, name in _TULU_NAMES.items()
    }
    config_names: ClassVar[Mapping[str, str | None]] = {"rope_layout": None}
    constants: ClassVar[Values] = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    config_defaults: ClassVar[Values] = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "rope_scaling": None}
    unties_for_training = True  # Upstream's model cannot run tied.
    vision_weights: ClassVar[tuple[str, ...]] = ("transformer/vte/embedding", "vision_head/kernel")

    rms_norm_eps: float = setting(values.positive)
    rope_theta: float = setting(values.positive)
    rope_scaling: Values | None = setting(values.rope_scaling, None)
    rope_layout: str = setting(values.one_of("interleaved", "half"), "interleaved")

    @classmethod
    def usual_tokens(cls, vocab: int) -> Values:
        bos, eos = (128_000, 128_001) if vocab in _LLAMA3_PADDED else (1, 2)
        return {"bos_token_id": bos, "eos_token_id": eos}

    @classmethod
    def unlikely_tokens(cls, vocab: int) -> tuple[tuple[int, int], ...]:
        return ((0, 1), (1, 2)) if vocab in _LLAMA3_PADDED else ((0, 1),)

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        found = {"rope_theta": config["theta"]} if config.get("theta") is not None else {}  # LWM's name.
        found |= super().read_config(config)
        if "use_hf_rotary_emb" in config:
            found["rope_layout"] = "half" if config["use_hf_rotary_emb"] else "interleaved"
        if "use_scaled_rope" in config and "rope_scaling" not in found:
            # Tulu's HF-style rotary code has no scaling, so that flag switches this one off.
            is_scaled = config["use_scaled_rope"] and not config.get("use_hf_rotary_emb")
            found |= _LLAMA31 if is_scaled else {"rope_scaling": None}
        return found

    @classmethod
    def read_run(cls, config: Values) -> RunFacts:
        stated, questions = super().read_run(config).stated, {}
        if "base_model" in config:  # The 2024 generation.
            stated.pop("tie_word_embeddings", None)  # It says True for untied models.
            theta = stated.get("rope_theta", EASYLM_THETA)
            # The fork that has LoRA is the one that honours theta.
            if isinstance(theta, (int, float)) and theta != EASYLM_THETA and "lora_rank" not in config:
                questions["rope_theta"] = _theta_question(theta)
        usual = {"rope_theta": EASYLM_THETA, "rope_scaling": None, "rope_layout": "interleaved"}
        return RunFacts(stated, {key: value for key, value in usual.items() if key not in stated}, questions)

    @property
    def interleaved(self) -> bool:
        return self.rope_layout == "interleaved"

    def computation(self) -> Computation:
        return Computation(self.rms_norm_eps, self.rope_theta, rope_scaling=self.rope_scaling)

    def for_training(self) -> Model:
        if self.num_attention_heads * self.head_dim != self.hidden_size:
            raise InputError(
                f"this model's head size is {self.head_dim}, and no {self.title} trainer can have another "
                "than hidden_size / num_attention_heads, here "
                f"{self.hidden_size / self.num_attention_heads:g}"
            )
        return self

    def trainer_config(self) -> dict[str, Any]:
        return super().trainer_config() | {
            "use_scaled_rope": self.rope_scaling == _LLAMA31_SCALING,
            "use_hf_rotary_emb": not self.interleaved,
            "theta": self.rope_theta,
            "scan_layers": False,
        }

    def lacks(self, *abilities: str) -> str | None:
        """What this model needs that a trainer with only these abilities would get wrong."""
        tulu_scales = self.rope_scaling == _LLAMA31_SCALING and self.interleaved
        needs = {
            "theta": self.rope_theta != EASYLM_THETA
            and f"it always trains with rope_theta {EASYLM_THETA:.0f}, not {self.rope_theta:.10g}",
            "llama31" if tulu_scales else "scaling": self.rope_scaling
            and "it lacks this model's rope scaling",
            "gqa": self.num_key_value_heads != self.num_attention_heads
            and "it has no grouped-query attention",
            "tied": self.tie_word_embeddings
            and "it needs an lm_head, so leave out --set tie_word_embeddings",
            "half": not self.interleaved and "it lacks the half rotary layout",
            "reward": self.head == SCORE_HEAD and "it has no score head",
        }
        return "; ".join(why for need, why in needs.items() if why and need not in abilities) or None

    def trainers(self, config_path: str) -> list[Trainer]:
        by_file = [f"--load_llama_config=json::{config_path}"]
        by_flags = [f"--llama.{name}={getattr(self, name)}" for name in UPSTREAM_FIELDS]
        return [
            Trainer(Llama.trainer, by_flags, self.lacks("gqa")),
            Trainer("Tulu", by_file, self.lacks("theta", "llama31", "gqa", "tied", "half", "reward")),
            Trainer("EasyLM 2023", by_file, self.lacks("tied")),
            Trainer("LWM", by_file, self.lacks("theta", "tied")),
        ]
