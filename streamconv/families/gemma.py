"""Gemma, under transformers' names (Gemma-EasyLM) and under LLaMA's (Open Cabrita)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from streamconv.families import family, llama, values
from streamconv.families.family import (
    Anatomy,
    Computation,
    ConfigKeys,
    Model,
    Training,
    setting,
)
from streamconv.families.rules import EMBEDDING, SCORE_HEAD, Rule, Sizes
from streamconv.families.train_script import LOAD_CHECKPOINT, TrainScript, Values, keys_named_alike

_VOCAB = 256_000
_TANH_GELU = "gelu_pytorch_tanh"

_GEMMA_EASYLM = TrainScript(
    name="Gemma-EasyLM",
    model_type="gemma",
    reads=keys_named_alike(
        "num_key_value_heads",
        "head_dim",
        "rms_norm_eps",
        "max_position_embeddings",
        "hidden_act",
        "tie_word_embeddings",
    ),
    fixes={"rope_theta": 10_000.0, "rope_scaling": None},
    module="EasyLM.models.gemma.gemma_train",
    flags=(LOAD_CHECKPOINT,),
    environment={"FLAX_RETURN_FROZENDICT": "true"},  # Without it, loading params fails.
    advice="It has no flag for its config, and always loads the config and the tokenizer of google/gemma-7b. "
    'In gemma_train.py, change GemmaConfig.from_pretrained("google/gemma-7b") to '
    'GemmaConfig.from_pretrained("{config}"). '
    "The dataset's seq_length must equal max_position_embeddings in that file",
)
_OPEN_CABRITA = TrainScript(
    name="Open Cabrita",
    model_type="gemma",
    reads=keys_named_alike("tie_word_embeddings", max_position_embeddings="max_sequence_length"),
    fixes={"rope_theta": 10_000.0, "rope_scaling": None, "rms_norm_eps": 1e-6, "hidden_act": _TANH_GELU},
)


def _preset(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int) -> Values:
    other = {"head_dim": 256, "rms_norm_eps": 1e-6, "max_position_embeddings": 8192}
    return family.preset(_VOCAB, hidden, ffn, layers, heads, num_key_value_heads=kv_heads, **other)


_7B = _preset(3072, 24576, 28, 16, 16)


def _under_flax_name(rule: Rule) -> Rule:
    last = "embedding" if rule.role == EMBEDDING else "kernel" if rule.transposed else "weight"
    return replace(rule, easylm=rule.hf.removesuffix("weight").replace(".", "/") + last)


@dataclass(frozen=True, kw_only=True)
class Gemma(Model):
    title = "Gemma"
    model_type = "gemma"
    class_prefix = "Gemma"
    anatomy = Anatomy(
        tuple(_under_flax_name(rule) for rule in llama.RULES if rule.role != SCORE_HEAD),
        norm_starts_at_one=False,  # Its norms are stored as offsets from 1.
        tied_unless_stored=True,
    )
    config_keys = ConfigKeys(
        constants={"attention_bias": False},
        defaults={
            "rms_norm_eps": 1e-6,
            "rope_theta": 10_000.0,
            "rope_scaling": None,
            "hidden_act": _TANH_GELU,
            "tie_word_embeddings": True,
            "max_position_embeddings": 8192,
        },
    )
    training = Training(
        scripts=(_GEMMA_EASYLM,),
        presets={"2b": _preset(2048, 16384, 18, 8, 1), "7b": _7B},
        preset_prefix="gemma_",
    )

    rms_norm_eps: float = setting(values.positive)
    rope_theta: float = setting(values.positive)
    rope_scaling: Values | None = setting(values.rope_scaling, None)
    # The two differ by far less than bfloat16 rounds away, so a base that has the other one is no conflict.
    hidden_act: str = setting(values.one_of("gelu", _TANH_GELU), "gelu", shapes_logits=False)

    @classmethod
    def defaults_for(cls, sizes: Sizes) -> Values:
        return {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0} if sizes.vocab >= _VOCAB else {}

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        # The first Gemma configs say "gelu" by mistake. transformers runs those with the tanh approximation,
        # and its releases of 2024 take the true activation from hidden_activation.
        if config.get("hidden_act") not in (None, "gelu"):
            return super().read_config(config)
        activation = config.get("hidden_activation") or (config.get("hidden_act") and _TANH_GELU)
        return super().read_config({**config, "hidden_act": activation})

    def config(self) -> dict[str, Any]:
        return super().config() | {"hidden_activation": self.hidden_act}

    def trainer_config(self) -> dict[str, Any]:
        # The transformers that the fork pins knows the tanh approximation only under its older name.
        return super().trainer_config() | (
            {"hidden_act": "gelu_new"} if self.hidden_act == _TANH_GELU else {}
        )

    def computation(self) -> Computation:
        scale = self.hidden_size**0.5
        return Computation(
            self.rms_norm_eps,
            self.rope_theta,
            self.hidden_act,
            self.rope_scaling,
            norm_offset=1.0,
            embedding_scale=scale,
        )


@dataclass(frozen=True, kw_only=True)
class GemmaUnderLlamaNames(Gemma):
    anatomy = replace(Gemma.anatomy, rules=tuple(rule for rule in llama.RULES if not rule.optional))
    training = Training(
        scripts=(_OPEN_CABRITA,),
        # This fork has no shared kv heads; its importer repeats 2B's.
        presets={"2b": _preset(2048, 16384, 18, 8, 8), "7b": _7B},
        preset_prefix="gemma_",
    )

    @classmethod
    def why_shapes_suggest_it(cls, sizes: Sizes) -> str | None:
        if sizes.kv_width != sizes.query_width:
            return None
        if sizes.vocab >= _VOCAB:
            return "no lm_head, and a vocabulary as large as Gemma's"
        return "no lm_head, and a wq that is not square" if sizes.query_width != sizes.hidden else None
