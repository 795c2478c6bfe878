"""Gemma, under transformers' names (Gemma-EasyLM) and under LLaMA's (Open Cabrita)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from streamconv.families import family, llama, values
from streamconv.families.family import Computation, Model, Trainer, Values, setting
from streamconv.families.rules import EMBEDDING, SCORE_HEAD, Rule, Sizes

_VOCAB = 256_000
_TANH_GELU = "gelu_pytorch_tanh"


def _preset(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int) -> Values:
    other = {"head_dim": 256, "rms_norm_eps": 1e-6, "max_position_embeddings": 8192}
    return family.preset(_VOCAB, hidden, ffn, layers, heads, num_key_value_heads=kv_heads, **other)


def _under_flax_name(rule: Rule) -> Rule:
    last = "embedding" if rule.role == EMBEDDING else "kernel" if rule.transposed else "weight"
    return replace(rule, easylm=rule.hf.removesuffix("weight").replace(".", "/") + last)


@dataclass(frozen=True, kw_only=True)
class Gemma(Model):
    title = "Gemma"
    model_type = "gemma"
    class_prefix = "Gemma"
    trainer = "Gemma-EasyLM"
    rules = tuple(_under_flax_name(rule) for rule in llama.RULES if rule.role != SCORE_HEAD)
    presets: ClassVar[Mapping[str, Values]] = {
        "2b": _preset(2048, 16384, 18, 8, 1),
        "7b": _preset(3072, 24576, 28, 16, 16),
    }
    constants: ClassVar[Values] = {"attention_bias": False, "rope_scaling": None}
    config_defaults: ClassVar[Values] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[Values] = {"rope_theta": 10_000.0}
    tied_unless_stored = True
    norm_starts_at_one = False  # Its norms are stored as offsets from 1.

    rms_norm_eps: float = setting(values.positive)
    rope_theta: float = setting(values.positive)
    # The two differ by far less than bfloat16's rounding, and transformers takes either for the second.
    hidden_act: str = setting(values.one_of("gelu", _TANH_GELU), "gelu", changes_logits=False)

    @classmethod
    def usual_tokens(cls, vocab: int) -> Values:
        return {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}

    def config(self) -> dict[str, Any]:
        return super().config() | {"hidden_activation": self.hidden_act}

    def computation(self) -> Computation:
        scale = self.hidden_size**0.5
        return Computation(
            self.rms_norm_eps, self.rope_theta, self.hidden_act, norm_offset=1.0, embedding_scale=scale
        )

    def trainers(self, config_path: str) -> list[Trainer]:
        names = (*llama.UPSTREAM_FIELDS, "head_dim", "hidden_act", "tie_word_embeddings")
        update = {name: getattr(self, name) for name in names}
        return [Trainer(self.trainer, [f"--update_gemma_config={update}"], self.unlike_fixed())]


@dataclass(frozen=True, kw_only=True)
class GemmaUnderLlamaNames(Gemma):
    rules = tuple(rule for rule in llama.RULES if not rule.optional)
    # This fork has no shared kv heads; its importer repeats 2B's.
    presets: ClassVar[Mapping[str, Values]] = {**Gemma.presets, "2b": _preset(2048, 16384, 18, 8, 8)}
    fixed: ClassVar[Values] = {"rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "hidden_act": _TANH_GELU}

    @classmethod
    def sign_in_shapes(cls, sizes: Sizes) -> str | None:
        if sizes.kv_width != sizes.query_width:
            return None
        if sizes.vocab >= _VOCAB:
            return "no lm_head, and a vocabulary as large as Gemma's"
        return "no lm_head, and a wq that is not square" if sizes.query_width != sizes.hidden else None
