"""Mistral: LLaMA's tensors, with attention that may be limited to a sliding window.

No trainer has a window. Within the window's length that makes no difference, so a model that was trained
on texts that fit keeps its base's window, and one that was trained on longer texts has lost it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from streamconv.families import values
from streamconv.families.family import Computation, Model, setting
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
    scripts = (_HXSSGAA, *Llama.scripts)
    presets: ClassVar[Mapping[str, Values]] = {"7b": _7B, "7b_54592": {**_7B, "vocab_size": 54_592}}
    preset_prefix = "mistral_"
    constants: ClassVar[Values] = {"hidden_act": "silu"}
    config_defaults: ClassVar[Values] = {**Llama.config_defaults, "sliding_window": 4096}
    vision_weights = ()
    inherited = ("sliding_window",)

    sliding_window: int | None = setting(values.optional(values.count), None)

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        found = super().read_config(config)
        if values.holds_only(config.get("layer_types"), "full_attention"):
            found["sliding_window"] = None  # transformers 5 then applies the window to no layer.
        return found

    @classmethod
    def after_training(cls, base: Values, context: int) -> Values:
        window = base.get("sliding_window")
        return {**base, "sliding_window": None} if window and context > window else base

    def computation(self) -> Computation:
        return replace(super().computation(), window=self.sliding_window)

    def without_idle_settings(self) -> Model:
        is_idle = self.longest_training_context() == self.max_position_embeddings
        return replace(self, sliding_window=None) if is_idle else self

    def longest_training_context(self) -> int:
        return min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)
