"""GPT-J, as EasyLM trained it until 2023."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.families import values
from streamconv.families.family import (
    Anatomy,
    Computation,
    ConfigKeys,
    Model,
    Rotary,
    Training,
    preset,
    setting,
)
from streamconv.families.rules import (
    ATTENTION_NORM,
    ATTENTION_OUT,
    DOWN,
    EMBEDDING,
    FINAL_NORM,
    KEY,
    LAYER,
    LM_HEAD,
    QUERY,
    UP,
    VALUE,
    Rule,
    Sizes,
)
from streamconv.families.train_script import LOAD_CHECKPOINT, TrainScript, Values

_LAYER = f"transformer/h/{LAYER}"
_END_OF_TEXT = 50_256


def _rule(role: str, easylm: str, *axes: str) -> Rule:
    module, _, last = easylm.rpartition("/")
    return Rule(role, easylm, f"{module.replace('/', '.')}.weight", axes, transposed=last == "kernel")


def _with_bias(role: str, easylm: str, *axes: str) -> tuple[Rule, Rule]:
    weight = _rule(role, easylm, *axes)
    return weight, weight.bias()


_RULES = (
    _rule(EMBEDDING, "transformer/wte/embedding", "vocab", "hidden"),
    *_with_bias(FINAL_NORM, "transformer/ln_f/scale", "hidden"),
    *_with_bias(ATTENTION_NORM, f"{_LAYER}/ln_1/scale", "hidden"),
    _rule(QUERY, f"{_LAYER}/attn/q_proj/kernel", "hidden", "hidden"),
    _rule(KEY, f"{_LAYER}/attn/k_proj/kernel", "hidden", "hidden"),
    _rule(VALUE, f"{_LAYER}/attn/v_proj/kernel", "hidden", "hidden"),
    _rule(ATTENTION_OUT, f"{_LAYER}/attn/out_proj/kernel", "hidden", "hidden"),
    *_with_bias(UP, f"{_LAYER}/mlp/fc_in/kernel", "hidden", "ffn"),
    *_with_bias(DOWN, f"{_LAYER}/mlp/fc_out/kernel", "ffn", "hidden"),
    *_with_bias(LM_HEAD, "lm_head/kernel", "hidden", "vocab"),  # The Flax model cannot run tied.
)
_DEFAULTS = {"rotary_dim": 64, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}
_EASYLM = TrainScript(
    name="EasyLM 2023",
    model_type="gptj",
    reads={},
    decode=lambda config, flags: GptJ.read_config(config),  # It has transformers' own keys.
    module="EasyLM.models.gptj.gptj_train",
    flags=(LOAD_CHECKPOINT, "--load_gptj_config=json::{config}"),
    tokenizer_flag="--tokenizer.name",
)


@dataclass(frozen=True, kw_only=True)
class GptJ(Model):
    title = "GPT-J"
    model_type = "gptj"
    class_prefix = "GPTJ"
    anatomy = Anatomy(_RULES, Rotary.NEIGHBOURS, buffers=(".attn.bias", ".attn.masked_bias"))  # Causal masks.
    config_keys = ConfigKeys(
        names={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "num_key_value_heads": None,
            "head_dim": None,
        },
        constants={"scale_attn_weights": True},
        defaults=_DEFAULTS,
    )
    training = Training(
        scripts=(_EASYLM,),
        presets={"6b": preset(50_400, 4096, 16384, 28, 16, **_DEFAULTS)},
        preset_prefix="gptj_",
    )

    rotary_dim: int = setting(values.count)
    layer_norm_epsilon: float = setting(values.positive)
    activation_function: str = setting(values.one_of("gelu_new", "gelu_pytorch_tanh", "gelu", "relu", "silu"))

    def __post_init__(self) -> None:
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise InputError(f"rotary_dim is {self.rotary_dim}, but must be even and at most {self.head_dim}")

    @classmethod
    def defaults_for(cls, sizes: Sizes) -> Values:
        is_gpt2s = _END_OF_TEXT < sizes.vocab <= 50_432
        return {"bos_token_id": _END_OF_TEXT, "eos_token_id": _END_OF_TEXT} if is_gpt2s else {}

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        found = super().read_config(config)
        hidden, heads = found.get("hidden_size"), found.get("num_attention_heads")
        # 0 and null mean the whole head, and null crashes transformers.
        if (
            not config.get("rotary_dim", True)
            and isinstance(hidden, int)
            and isinstance(heads, int)
            and heads
        ):
            found["rotary_dim"] = hidden // heads
        return found

    def computation(self) -> Computation:
        return Computation(
            self.layer_norm_epsilon,
            10_000.0,
            self.activation_function,
            rotary_width=self.rotary_dim,
            norm_subtracts_mean=True,
            parallel_block=True,
        )
