"""OLMo, as Tulu's fork trains it: LLaMA's matrices, with norms that have no weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from streamconv.families import llama, values
from streamconv.families.family import Computation, Model, RunFacts, Values, preset, setting
from streamconv.families.rules import ATTENTION_OUT, GATE, QUERY, SCORE_HEAD, UP, Rule

_TRANSFORMERS_EPS = 1e-5
_OWN_RULES = (
    llama.layer_rule(QUERY, "attention/wq", "self_attn.q_proj", "hidden", "hidden"),
    llama.layer_rule(ATTENTION_OUT, "attention/wo", "self_attn.o_proj", "hidden", "hidden"),
    llama.layer_rule(UP, "feed_forward/w1", "mlp.up_proj", "hidden", "ffn"),  # LLaMA's w1 is the gate.
    llama.layer_rule(GATE, "feed_forward/w3", "mlp.gate_proj", "hidden", "ffn"),
)
_7B = preset(50_304, 4096, 11008, 32, 32, clip_qkv=None)


def _own(rule: Rule) -> Rule:
    return next((own for own in _OWN_RULES if own.easylm == rule.easylm), rule)


@dataclass(frozen=True, kw_only=True)
class Olmo(Model):
    title = "OLMo"
    model_type = "olmo"
    class_prefix = "Olmo"
    trainer = "Tulu"
    rules = tuple(_own(rule) for rule in llama.RULES if len(rule.axes) == 2 and rule.role != SCORE_HEAD)
    presets: ClassVar[Mapping[str, Values]] = {
        "7b": _7B,
        "17_7b": _7B | {"max_position_embeddings": 4096, "clip_qkv": 8.0},
    }
    config_names: ClassVar[Mapping[str, str | None]] = {"head_dim": None, "rms_norm_eps": None}
    constants: ClassVar[Values] = {"hidden_act": "silu", "attention_bias": False, "rope_scaling": None}
    config_defaults: ClassVar[Values] = {"rope_theta": 10_000.0, "clip_qkv": None}
    fixed: ClassVar[Values] = {"rope_theta": 10_000.0}

    rope_theta: float = setting(values.positive)
    clip_qkv: float | None = setting(values.optional(values.positive))
    rms_norm_eps: float = setting(values.positive, _TRANSFORMERS_EPS, changes_logits=False)

    @classmethod
    def usual_tokens(cls, vocab: int) -> Values:
        return {"bos_token_id": 50_279, "eos_token_id": 50_279, "pad_token_id": 1} if vocab > 50_279 else {}

    @classmethod
    def read_run(cls, config: Values) -> RunFacts:
        facts = super().read_run(config)
        return replace(facts, implied=facts.implied | {"clip_qkv": None})

    def computation(self) -> Computation:
        return Computation(
            _TRANSFORMERS_EPS, self.rope_theta, norm_subtracts_mean=True, clip_qkv=self.clip_qkv
        )

    def notes(self) -> list[str]:
        if self.rms_norm_eps == _TRANSFORMERS_EPS:
            return []
        return [
            f"the model was trained with rms_norm_eps {self.rms_norm_eps:g}, but transformers has no such "
            f"setting for OLMo and uses {_TRANSFORMERS_EPS:g}, so its logits will differ a little"
        ]

    def trainer_config(self) -> dict[str, object]:
        return super().trainer_config() | {"rms_norm_eps": self.rms_norm_eps}  # The fork's default is 1e-6.
