"""Mistral: a LLaMA with attention that may be limited to a sliding window. LLaMA's trainers train it too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from streamconv.families import values
from streamconv.families.family import Computation, Training, setting
from streamconv.families.llama import Llama, preset
from streamconv.families.llama_scripts import EASYLM_2023, PLAIN_ROPE
from streamconv.families.train_script import LOAD_CHECKPOINT, TrainScript, Values

_7B = preset(32_000, 4096, 14336, 32, 32, 1e-5, num_key_value_heads=8)
_HXSSGAA = TrainScript(
    name="hxssgaa's fork",
    model_type="mistral",
    reads={**EASYLM_2023.reads, "num_key_value_heads": "num_key_value_heads"},
    fixes=PLAIN_ROPE,
    module="EasyLM.models.mistral.mistral_train",
    flags=(LOAD_CHECKPOINT, "--load_mistral_config=json::{config}"),
    tokenizer_flag="--tokenizer.vocab_file",
    needs_sentencepiece=True,
    advice="The script is on the fork's branch develop",
)


@dataclass(frozen=True, kw_only=True)
class Mistral(Llama):
    title = "Mistral"
    model_type = "mistral"
    class_prefix = "Mistral"
    anatomy = replace(Llama.anatomy, vision=())
    config_keys = replace(
        Llama.config_keys,
        constants={"hidden_act": "silu"},
        defaults={
            **Llama.config_keys.defaults,
            "sliding_window": 4096,
            "max_position_embeddings": 131_072,
        },
    )
    training = Training(
        scripts=(_HXSSGAA, *Llama.training.scripts),
        presets={"7b": _7B, "7b_54592": {**_7B, "vocab_size": 54_592}},
        preset_prefix="mistral_",
        unties=True,
    )

    sliding_window: int | None = setting(values.optional(values.count), None)

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        found = super().read_config(config)
        if values.holds_only(config.get("layer_types"), "full_attention"):
            found["sliding_window"] = None  # transformers 5 then applies the window to no layer.
        return found

    def computation(self) -> Computation:
        return replace(super().computation(), window=self.sliding_window)
