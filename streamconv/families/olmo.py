"""OLMo, as Tulu's fork trains it: LLaMA's matrices, with norms that have no weights."""

from __future__ import annotations

from dataclasses import dataclass

from streamconv.families import llama, values
from streamconv.families.family import (
    Anatomy,
    Computation,
    ConfigKeys,
    Model,
    Training,
    preset,
    setting,
)
from streamconv.families.rules import ATTENTION_OUT, GATE, QUERY, SCORE_HEAD, UP, Rule, Sizes
from streamconv.families.train_script import LOAD_CHECKPOINT, TrainScript, Values, keys_named_alike

_TRANSFORMERS_EPS = 1e-5
_OWN_RULES = (
    llama.layer_rule(QUERY, "attention/wq", "self_attn.q_proj", "hidden", "hidden"),
    llama.layer_rule(ATTENTION_OUT, "attention/wo", "self_attn.o_proj", "hidden", "hidden"),
    llama.layer_rule(UP, "feed_forward/w1", "mlp.up_proj", "hidden", "ffn"),  # LLaMA's w1 is the gate.
    llama.layer_rule(GATE, "feed_forward/w3", "mlp.gate_proj", "hidden", "ffn"),
)
_7B = preset(50_304, 4096, 11008, 32, 32, clip_qkv=None)
_TULU = TrainScript(
    name="Tulu",
    model_type="olmo",
    reads=keys_named_alike(
        "num_key_value_heads",
        "rms_norm_eps",
        "clip_qkv",
        "tie_word_embeddings",
        max_position_embeddings="max_sequence_length",
    ),
    fixes={"rope_theta": 10_000.0, "rope_scaling": None, "clip_qkv": None},
    module="EasyLM.models.olmo.olmo_train",
    flags=(LOAD_CHECKPOINT, "--load_olmo_config=json::{config}", "--num_epochs=1"),
    tokenizer_flag="--tokenizer",
)


def _own(rule: Rule) -> Rule:
    return next((own for own in _OWN_RULES if own.easylm == rule.easylm), rule)


@dataclass(frozen=True, kw_only=True)
class Olmo(Model):
    title = "OLMo"
    model_type = "olmo"
    class_prefix = "Olmo"
    anatomy = Anatomy(
        tuple(_own(rule) for rule in llama.RULES if len(rule.axes) == 2 and rule.role != SCORE_HEAD)
    )
    config_keys = ConfigKeys(
        names={"head_dim": None, "rms_norm_eps": None},
        constants={"hidden_act": "silu", "attention_bias": False},
        defaults={"rope_theta": 10_000.0, "rope_scaling": None, "clip_qkv": None},
        fixed={"rms_norm_eps": _TRANSFORMERS_EPS},
    )
    training = Training(
        scripts=(_TULU,),
        presets={"7b": _7B, "17_7b": _7B | {"max_position_embeddings": 4096, "clip_qkv": 8.0}},
        preset_prefix="olmo_",
    )

    rope_theta: float = setting(values.positive)
    rope_scaling: Values | None = setting(values.rope_scaling, None)
    clip_qkv: float | None = setting(values.optional(values.positive))
    rms_norm_eps: float = setting(values.positive, _TRANSFORMERS_EPS)

    @classmethod
    def defaults_for(cls, sizes: Sizes) -> Values:
        is_olmos_own = 50_280 <= sizes.vocab <= 50_304
        return {"bos_token_id": 50_279, "eos_token_id": 50_279, "pad_token_id": 1} if is_olmos_own else {}

    def computation(self) -> Computation:
        return Computation(
            self.rms_norm_eps,
            self.rope_theta,
            rope_scaling=self.rope_scaling,
            norm_subtracts_mean=True,
            clip_qkv=self.clip_qkv,
        )

    def trainer_config(self) -> dict[str, object]:
        return super().trainer_config() | {"rms_norm_eps": self.rms_norm_eps}  # The fork's default is 1e-6.
