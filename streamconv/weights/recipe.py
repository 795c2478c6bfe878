"""What each tensor of a model is made of: a stored weight, and whatever is added to it or replaces it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from streamconv.families.matching import EASYLM, Naming, Place, Weights
from streamconv.formats.views import Weight
from streamconv.settings.facts import Fact
from streamconv.settings.questions import Question
from streamconv.weights.rotary_pattern import RotaryPattern, read_rotary_pattern


class FactorPair(NamedTuple):
    """The LoRA factors of one weight. Their product is scaled by alpha / divisor."""

    up: Weight
    down: Weight
    divisor: float
    alpha: float | None = None  # If it has its own, in place of the adapter's.


class TrainedRows(NamedTuple):
    """The rows of some tokens, which replace those of the embedding or the head."""

    ids: tuple[int, ...]
    rows: Weight


@dataclass(frozen=True)
class Recipe:
    weights: Weights  # SOURCE's. Under an adapter they are its base's.
    base: Weights | None = None  # Added to `weights`, which are then a diff.
    base_is_unconfirmed: bool = False  # Whether the diff's values could not show that this is their base.
    # What an adapter brings.
    pairs: Mapping[Place, FactorPair] = field(default_factory=dict)
    replacements: Mapping[Place, Weight] = field(default_factory=dict)  # In place of those in `weights`.
    trained_rows: Mapping[Place, TrainedRows] = field(default_factory=dict)
    adapter_naming: Naming | None = None
    facts: Sequence[Fact] = ()
    questions: Sequence[Question] = ()
    alpha: float = 0.0  # Known once the settings are decided.

    @property
    def is_from_trainer(self) -> bool:
        """Whether one of EasyLM's trainers can have saved it, and so has run the model as it is."""
        return (self.adapter_naming or self.weights.naming) is EASYLM

    @property
    def trained(self) -> Weights:
        """Those whose values can show something. A diff's own say little, but its base has the same heads."""
        return self.base or self.weights

    @cached_property
    def rotary_pattern(self) -> RotaryPattern | None:
        return read_rotary_pattern(self.trained)


class Adapter(NamedTuple):
    """Arrays of a source that mean something only on top of a model."""

    names: Collection[str]
    # Takes the recipe of that model, and whether its head is tied to its embedding.
    put_on: Callable[[Recipe, bool], Recipe]
    hint: str  # What to say if that model is not given.
