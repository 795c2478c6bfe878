"""adapter_config.json: what PEFT's keys mean, and the file that we write for a LoRA run."""

from __future__ import annotations

import operator
import re
import reprlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.families.family import Model
from streamconv.families.train_script import Values
from streamconv.settings.other_keys import about_key
from streamconv.settings.questions import Question
from streamconv.weights.recipe import Recipe

# The keys that we use, and those that only steer training, loading or the first values of the factors.
_HANDLED = """
    r lora_alpha use_rslora rank_pattern alpha_pattern modules_to_save bias target_modules exclude_modules
    layers_to_transform layers_pattern trainable_token_indices ensure_weight_tying base_model_name_or_path
    revision auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out merge_weights runtime_config
    megatron_core qalora_group_size eva_config loftq_config corda_config astra_config lora_ga_config
    unsloth_training_method unsloth_load_in_4bit
"""
# With one of these switched on, the adapter no longer just adds a product to its base.
_OTHER_MATHEMATICS = """
    use_dora lora_bias use_qalora use_bdlora alora_invocation_tokens layer_replication target_parameters
    arrow_config kasa_config
"""
_ALLOWED = {
    "peft_type": ("lora",),
    "task_type": ("none", "causal_lm", "casual_lm", "seq_cls"),  # Older releases let the misspelling pass.
    # With the others, such as pissa, peft changes the base before it adds the adapter.
    "init_lora_weights": ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"),
}


@dataclass(frozen=True)
class PeftConfig:
    name: str  # For messages.
    document: Values

    def __post_init__(self) -> None:
        for key, value in {"peft_type": None, **self.document}.items():
            is_other_kind = key in _ALLOWED and str(value).lower() not in _ALLOWED[key]
            if is_other_kind or (value and key in _OTHER_MATHEMATICS.split()):
                raise InputError(
                    f"{self.name} has {key} = {reprlib.repr(value)}, and streamconv merges only plain LoRA. "
                    "Merge this adapter with peft, check its logits, and give the folder that you save"
                )

    def unread_keys(self) -> list[Question]:
        """peft writes every key that it has, and those of a method that is not in use are empty or false."""
        known = {*_HANDLED.split(), *_ALLOWED}
        return [
            about_key(key, value, self.name)
            for key, value in self.document.items()
            if value and key not in known
        ]

    @property
    def base_name(self) -> str | None:
        name = self.document.get("base_model_name_or_path")
        return name[:500] if name and isinstance(name, str) else None

    @property
    def is_classifier(self) -> bool:
        return str(self.document.get("task_type")).lower() == "seq_cls"

    @cached_property
    def _patterns(self) -> dict[str, list[tuple[re.Pattern[str], Any]]]:
        """Compiled once, since `re` itself remembers only 512."""
        return {
            key: [
                (re.compile(rf"(.*\.)?({pattern})$"), value)
                for pattern, value in (self.document.get(key) or {}).items()
            ]
            for key in ("rank_pattern", "alpha_pattern")
        }

    def own_value(self, key: str, module: str) -> Any:
        """That of the first pattern under this key that matches the module."""
        return next((value for pattern, value in self._patterns[key] if pattern.match(module)), None)

    def _names(self, key: str, module: str) -> bool:
        """Whether that key, which is a pattern or a list of endings, names this module."""
        listed = self.document.get(key) or []
        if isinstance(listed, str):
            return bool(re.fullmatch(listed, module))
        return any(f".{module}".endswith(f".{ending}") for ending in listed)

    def adapts(self, module: str, layer: int | None) -> bool:
        targets, layers = self.document.get("target_modules"), self.document.get("layers_to_transform")
        if layer is None and self.document.get("ensure_weight_tying"):
            return True  # peft then adapts the head and the embedding if either is named.
        is_target = targets in (None, "all-linear") or self._names("target_modules", module)
        is_in_layers = layers in (None, []) or layer in (
            None,
            *(layers if isinstance(layers, list) else [layers]),
        )
        is_named_in_full = isinstance(targets, list) and module in targets  # That holds in any layer.
        return is_target and (is_in_layers or is_named_in_full) and not self._names("exclude_modules", module)

    def trains_whole(self, module: str) -> bool:
        return any(module.endswith(ending) for ending in self.document.get("modules_to_save") or ())

    def trained_tokens(self, module: str) -> list[int] | None:
        """The ids whose rows were trained in that module. A plain list is for the embedding."""
        ids = self.document.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((own for ending, own in ids.items() if module.endswith(ending)), None)
        return None if ids is None else [operator.index(id) for id in ids]


def peft_config(recipe: Recipe, model: Model, base: tuple[str | None, str | None]) -> dict[str, Any]:
    """adapter_config.json for a LoRA run, with only keys that every release of PEFT knows."""
    (name, revision), pairs = base, recipe.pairs
    roles = {role for role, _ in pairs}
    return {
        "base_model_name_or_path": name,
        **({"revision": revision} if revision else {}),
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
        "lora_alpha": int(recipe.alpha) if recipe.alpha.is_integer() else recipe.alpha,
        "lora_dropout": 0.0,
        "peft_type": "LORA",
        "r": next(iter(pairs.values())).down.shape[0],
        "target_modules": sorted(
            rule.hf.split(".")[-2] for rule in model.anatomy.rules if rule.role in roles
        ),
        "task_type": "CAUSAL_LM",
    }
