"""Mistral, as hxssgaa's fork trains it: LLaMA's tensors under another name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from streamconv.families import values
from streamconv.families.family import Computation, Model, Trainer, Values, setting
from streamconv.families.llama import EASYLM_THETA, Llama, preset

_7B = preset(32_000, 4096, 14336, 32, 32, 1e-5, num_key_value_heads=8)


@dataclass(frozen=True, kw_only=True)
class Mistral(Llama):
    title = "Mistral"
    model_type = "mistral"
    class_prefix = "Mistral"
    trainer = "hxssgaa's fork"
    presets: ClassVar[Mapping[str, Values]] = {"7b": _7B, "7b_54592": {**_7B, "vocab_size": 54_592}}
    constants: ClassVar[Values] = {"hidden_act": "silu"}
    config_defaults: ClassVar[Values] = {**Llama.config_defaults, "sliding_window": 4096}
    # The fork attends to the whole context.
    fixed: ClassVar[Values] = {"rope_theta": EASYLM_THETA, "sliding_window": None}
    vision_weights = ()

    # A base's window is no dispute: no trainer has one, and up to its length it changes nothing.
    sliding_window: int | None = setting(values.optional(values.count), None, changes_logits=False)

    def computation(self) -> Computation:
        return replace(super().computation(), window=self.sliding_window)

    def for_training(self) -> Model:
        """Within the window, a model that attends to everything is the same model."""
        super().for_training()
        context = min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)
        return replace(self, max_position_embeddings=context, sliding_window=None)

    def trainers(self, config_path: str) -> list[Trainer]:
        flags = [f"--load_mistral_config=json::{config_path}"]
        return [Trainer(self.trainer, flags, self.lacks("gqa", "tied")), *super().trainers(config_path)]
