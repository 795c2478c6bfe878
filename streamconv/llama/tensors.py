"""The table of LLaMA's weights: EasyLM's name and shape, and the name in transformers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    vocab: int
    hidden: int
    ffn: int
    layers: int
    query: int  # Heads times head size.
    key: int  # Key-value heads times head size.


@dataclass(frozen=True)
class Role:
    easylm: str
    hf: str
    axes: tuple[str, ...]  # EasyLM's shape, as fields of Sizes; "one" is 1.
    transposed: bool = True
    rotary: bool = False

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(1 if axis == "one" else getattr(sizes, axis) for axis in self.axes)

    def hf_shape(self, sizes: Sizes) -> tuple[int, ...]:
        return self.shape(sizes)[::-1] if self.transposed else self.shape(sizes)

    def easylm_name(self, layer: int | str | None = None) -> str:
        return self.easylm if layer is None else f"transformer/h/{layer}/{self.easylm}"

    def hf_name(self, layer: int | None = None) -> str:
        return f"{self.hf}.weight" if layer is None else f"model.layers.{layer}.{self.hf}.weight"


QUERY = Role("attention/wq/kernel", "self_attn.q_proj", ("hidden", "query"), rotary=True)
KEY = Role("attention/wk/kernel", "self_attn.k_proj", ("hidden", "key"), rotary=True)
VALUE = Role("attention/wv/kernel", "self_attn.v_proj", ("hidden", "key"))
ATTENTION_OUT = Role("attention/wo/kernel", "self_attn.o_proj", ("query", "hidden"))
GATE = Role("feed_forward/w1/kernel", "mlp.gate_proj", ("hidden", "ffn"))
DOWN = Role("feed_forward/w2/kernel", "mlp.down_proj", ("ffn", "hidden"))
UP = Role("feed_forward/w3/kernel", "mlp.up_proj", ("hidden", "ffn"))
ATTENTION_NORM = Role("attention_norm/kernel", "input_layernorm", ("hidden",), transposed=False)
FFN_NORM = Role("ffn_norm/kernel", "post_attention_layernorm", ("hidden",), transposed=False)
LAYER_ROLES = (QUERY, KEY, VALUE, ATTENTION_OUT, GATE, DOWN, UP, ATTENTION_NORM, FFN_NORM)

EMBEDDING = Role("transformer/wte/embedding", "model.embed_tokens", ("vocab", "hidden"), transposed=False)
FINAL_NORM = Role("transformer/ln_f/kernel", "model.norm", ("hidden",), transposed=False)
LM_HEAD = Role("lm_head/kernel", "lm_head", ("hidden", "vocab"))
SCORE_HEAD = Role("score/kernel", "score", ("hidden", "one"))

CAUSAL_LM = "LlamaForCausalLM"
REWARD_MODEL = "LlamaForSequenceClassification"
HEADS = {CAUSAL_LM: LM_HEAD, REWARD_MODEL: SCORE_HEAD}
