"""adapter_config.json: what PEFT's keys mean, and the file that we write for a LoRA run."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.families.family import Model
from streamconv.families.train_script import Values
from streamconv.weights.recipe import Recipe

# The keys that we use, and those that only steer training or loading. Any other must be switched off.
_HANDLED = """
    r lora_alpha use_rslora rank_pattern alpha_pattern modules_to_save bias target_modules exclude_modules
    layers_to_transform layers_pattern base_model_name_or_path revision auto_mapping peft_version
    inference_mode lora_dropout fan_in_fan_out merge_weights runtime_config megatron_core qalora_group_size
    eva_config loftq_config corda_config
"""
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_CLS"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),  # The others change the base.
}


@dataclass(frozen=True)
class PeftConfig:
    name: str  # For messages.
    document: Values

    def __post_init__(self) -> None:
        for key, value in {"peft_type": None, **self.document}.items():
            if not (value in _ALLOWED[key] if key in _ALLOWED else key in _HANDLED.split() or not value):
                raise InputError(
                    f"{self.name} has {key[:80]} = {reprlib.repr(value)}, and streamconv merges only plain "
                    "LoRA. Merge this adapter with peft, check its logits, and give the folder that you save"
                )

    @property
    def base_name(self) -> str | None:
        name = self.document.get("base_model_name_or_path")
        return name[:500] if name and isinstance(name, str) else None

    def own_value(self, key: str, module: str) -> Any:
        """That of the first pattern under this key that matches the module."""
        patterns = (self.document.get(key) or {}).items()
        return next((value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module)), None)

    def names(self, key: str, module: str) -> bool:
        """Whether that key, which is a pattern or a list of endings, names this module."""
        listed = self.document.get(key) or []
        if isinstance(listed, str):
            return bool(re.fullmatch(listed, module))
        return any(f".{module}".endswith(f".{ending}") for ending in listed)

    def adapts(self, module: str, layer: int | None) -> bool:
        targets, layers = self.document.get("target_modules"), self.document.get("layers_to_transform")
        is_target = targets in (None, "all-linear") or self.names("target_modules", module)
        is_in_layers = layers in (None, []) or layer in (
            None,
            *(layers if isinstance(layers, list) else [layers]),
        )
        return is_target and is_in_layers and not self.names("exclude_modules", module)

    def trains_whole(self, module: str) -> bool:
        return any(module.endswith(ending) for ending in self.document.get("modules_to_save") or ())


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
