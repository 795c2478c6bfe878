"""Which stored weights add up to the model.

- A whole model stands alone. A --base is only checked to be its ancestor.
- A diff is added to --base.
- A LoRA adapter, from a trainer or from PEFT, adds the product of each pair of its factors to --base.
- Some LoRA runs hold their base's weights too, and so are whole models with an adapter.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from streamconv.basics.errors import IncompleteError, InputError, some_of
from streamconv.basics.memory import Budget
from streamconv.families import Family, families_of_type
from streamconv.families.matching import EASYLM, Weights
from streamconv.families.rules import LM_HEAD
from streamconv.settings.decide import decide_family, highest
from streamconv.settings.facts import LAYOUT, MODEL_TYPE, TIED, Doubt, Fact, Rank
from streamconv.sources.inputs import Inputs
from streamconv.sources.runs import may_be_unfinished
from streamconv.sources.source import Source, refuse_changed
from streamconv.weights import diffs, lora, recognize
from streamconv.weights.recipe import Recipe


def combine(inputs: Inputs, model_type: Fact | None = None) -> Recipe:
    """Without a `model_type`, the family is the one that the inputs name, or else that the names show."""
    source, base, options = inputs.source, inputs.base, inputs.options
    with _naming_a_save_in_progress(source, inputs.budget):
        if source.damage:
            raise source.damage
        model_type = model_type or decide_family(inputs.facts(None))
        if base and base.is_adapter:
            raise InputError(
                f"the base {base.name} is an adapter. Give the adapter as SOURCE, and its model as --base"
            )
        if options.adapter and not (source.adapter and source.naming is EASYLM):
            raise InputError(f"--adapter is for a LoRA run, and {source.name} is none; leave it out")

        if not source.is_adapter:
            recipe = _on_its_base(_weights_of(source, model_type, inputs), inputs)
        elif base:
            recipe = Recipe(_weights_of_base(base, model_type, inputs))
        elif options.adapter:
            family = families_of_type(model_type.value if model_type else None)[0]
            recipe = Recipe(lora.weights_without_values(source.name, family, inputs.facts(family)))
        else:
            problem = f"{source.name} is a LoRA adapter. Give the model that it was trained on with --base"
            raise InputError(". ".join(filter(None, (problem, source.adapter and source.adapter.hint))))
        if source.adapter:
            is_tied = base is not None and _says(base, TIED, recipe.weights.family)
            recipe = source.adapter.put_on(recipe, is_tied or not recipe.weights.has(LM_HEAD))
    first_layer = (weight for (_, layer), weight in recipe.weights.stored.items() if layer == 0)
    inputs.budget.allow_up_to(sum(weight.view.size for weight in first_layer), "a layer")
    return recipe


@contextmanager
def _naming_a_save_in_progress(source: Source, budget: Budget) -> Iterator[None]:
    """A file that is being written looks wrong in all sorts of ways. Name the real cause."""
    try:
        yield
    except InputError as error:
        refuse_changed(source.files)
        if isinstance(error, IncompleteError) and may_be_unfinished(source.location, budget):
            raise InputError(
                "the trainer may still be writing this checkpoint, its newest, so try again later. "
                f"For now, {error}",
                retry=True,
            ) from None
        raise


def _says(model: Source, key: str, family: Family) -> Any:
    """What a model's own files say of one setting."""
    fact = highest(model.facts(family), key)
    return fact and not isinstance(fact.value, Doubt) and fact.value


def _weights_of(model: Source, model_type: Fact | None, inputs: Inputs) -> Weights:
    vision = recognize.vision_weights(model.arrays)
    if vision and not inputs.options.text_only:
        raise InputError(
            f"{model.name} is a vision model: it has {some_of(vision)}, for which transformers has no "
            "class. To drop them and keep a model that is exact on text, pass --text-only"
        )
    left_out = {*vision, *(model.adapter.names if model is inputs.source and model.adapter else ())}
    arrays = {name: array for name, array in model.arrays.items() if name not in left_out}
    stack_axis = inputs.source.stack_axis if model.stack_axis is None else model.stack_axis
    return recognize.recognize(arrays, model.naming, model.name, model_type, stack_axis)


def _weights_of_base(base: Source, model_type: Fact | None, inputs: Inputs) -> Weights:
    if base.damage:
        raise InputError(str(base.damage))  # No trainer is still writing it.
    weights = _weights_of(base, model_type, inputs)
    if not inputs.options.no_diff_check:
        diffs.require_whole_base(base.name, weights)
    return replace(weights, own_layout=_says(base, LAYOUT, weights.family) or None)


def _on_its_base(weights: Weights, inputs: Inputs) -> Recipe:
    source, base, is_checked = inputs.source, inputs.base, not inputs.options.no_diff_check
    if base is None:
        if is_checked:
            diffs.require_whole_model(source.name, weights)
        return Recipe(weights)
    of_base = _weights_of_base(
        base, Fact(MODEL_TYPE, weights.family.model_type, Rank.SHAPES, "SOURCE"), inputs
    )
    if _says(base, TIED, weights.family):
        of_base = of_base.with_tied_weights()
    both = source.name, weights, base.name, of_base
    diffs.require_same_shapes(*both)
    if not diffs.is_diff_over(*both, is_checked):
        return Recipe(weights)
    diffs.require_every_weight(*both)
    return Recipe(weights, of_base, base_is_unconfirmed=is_checked and not diffs.require_diff_of(*both))
