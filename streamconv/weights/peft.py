"""PEFT's LoRA adapters: which weight each tensor belongs to.

    base_model.model.MODULE.lora_A.weight, lora_B.weight    add B @ A
    base_model.model.MODULE.lora_embedding_A, _B            add the transpose of B @ A
    base_model.model.MODULE.weight, or .bias                replaces the base's

A whole tensor is one that was trained (modules_to_save), or the base's own, which PEFT saves where training
resized the vocabulary. Only the base's own embedding stays tied to the head.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamconv.basics.errors import InputError, some_of
from streamconv.families import values
from streamconv.families.matching import HF, MAX_AXIS, Place, Weights, places, view_of
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD, VOCAB, Rule, Sizes
from streamconv.formats.hf_folder import ADAPTER_CONFIG
from streamconv.formats.views import StoredArray, Weight
from streamconv.settings.facts import ALPHA, ARCHITECTURES, TIED, Fact, Rank, facts_of
from streamconv.weights.lora import MAX_RANK
from streamconv.weights.peft_config import PeftConfig
from streamconv.weights.recipe import FactorPair, Recipe

PREFIX = "base_model.model."
_TENSOR = re.compile(
    re.escape(PREFIX) + r"(?P<module>.+?)\.(?:lora_(?P<embedding>embedding_)?(?P<factor>[AB])(?:\.weight)?"
    r"|(?:(?P<original>base_layer|original_module)\.|modules_to_save\.)?(?P<ending>weight|bias))"
)


def match_adapter(
    arrays: Mapping[str, StoredArray], config: PeftConfig, source: str, recipe: Recipe, is_tied: bool
) -> Recipe:
    try:
        return _match(arrays, config, recipe.weights, source, is_tied)
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise InputError(
            f"{config.name} has a rank, an alpha or a pattern that is unusable: {error}"
        ) from None


def _match(
    arrays: Mapping[str, StoredArray], config: PeftConfig, base: Weights, source: str, is_tied: bool
) -> Recipe:
    by_place = _by_place(arrays, config, base, source)
    stored, vocab = dict(base.stored), base.sizes.vocab
    pairs: dict[Place, FactorPair] = {}
    replacements: dict[Place, Weight] = {}
    for (rule, layer), tensors in by_place.items():
        place, module = (rule.role, layer), HF.name_of(rule, layer).rpartition(".")[0]
        if "A" in tensors or "B" in tensors:
            pairs[place] = _pair(tensors, module, layer, config, source)
        if "trained" in tensors:
            replacements[place] = tensors["trained"]
        if "original" in tensors and rule.role == EMBEDDING:
            stored[place] = tensors["original"]
        elif "original" in tensors:
            replacements.setdefault(place, tensors["original"])
        shapes = [tensors[kind].shape for kind in ("trained", "original") if kind in tensors]
        shapes += [(pairs[place].up.shape[0], pairs[place].down.shape[1])] if place in pairs else []
        vocab = max(vocab, *(_checked_vocab(shape, rule, base.sizes, module, source) for shape in shapes))
        if rule.role == SCORE_HEAD and place in replacements:
            stored[place] = replacements[place]

    stated: dict[str, Any] = {ALPHA: values.positive(config.document.get(ALPHA))}
    if config.document.get("task_type") == "SEQ_CLS":
        stated[ARCHITECTURES] = ["ForSequenceClassification"]
    if (ARCHITECTURES in stated or (SCORE_HEAD, None) in pairs) and (SCORE_HEAD, None) not in stored:
        raise InputError(f"{source} is for a classifier, but neither it nor its base holds a score head")
    facts = facts_of(stated, Rank.SOURCE, ADAPTER_CONFIG)
    if is_tied and any(role in (EMBEDDING, LM_HEAD) for role, _ in (*pairs, *replacements)):
        facts.append(Fact(TIED, False, Rank.SHAPES, "untied by the adapter"))
    weights = replace(base, stored=stored, sizes=replace(base.sizes, vocab=vocab))
    return Recipe(weights, pairs=pairs, replacements=replacements, adapter_naming=HF, facts=facts)


def _by_place(
    arrays: Mapping[str, StoredArray], config: PeftConfig, base: Weights, source: str
) -> dict[tuple[Rule, int | None], dict[str, Weight]]:
    """For each weight, its factors "A" and "B" and its "trained" or "original" whole tensor."""
    known = {HF.name_of(*place): place for place in places(base.family, base.sizes.layers)}
    found: dict[tuple[Rule, int | None], dict[str, Weight]] = defaultdict(dict)
    unknown = []
    for name, array in arrays.items():
        match = _TENSOR.fullmatch(name)
        place = match and known.get(f"{match['module']}.{match['ending'] or 'weight'}")
        if not (match and place):
            unknown.append(name[:200])
            continue
        if not (array.is_matrix or array.is_vector):
            raise InputError(
                f"{source}: {name} is {array.dtype} {list(array.shape)}, and no weight of floats"
            )
        is_trained = config.trains_whole(match["module"]) and not match["original"]
        view, is_flipped = view_of(array)
        kind = match["factor"] or ("trained" if is_trained else "original")
        if match["embedding"]:  # The transpose of B @ A is A's transpose times B's.
            kind, is_flipped = {"A": "B", "B": "A"}[kind], not is_flipped
        found[place][kind] = Weight(name, view, is_flipped)
    if unknown or not found:
        told = f"has tensors that its base has no place for: {some_of(unknown, 3)}" if unknown else "is empty"
        raise InputError(f"{source} {told}")
    return found


def _pair(
    tensors: Mapping[str, Weight], module: str, layer: int | None, config: PeftConfig, source: str
) -> FactorPair:
    if "A" not in tensors or "B" not in tensors:
        raise InputError(f"{source} holds only one of the two factors of {module}")
    if not config.adapts(module, layer):
        raise InputError(f"{source} holds factors for {module}, which {ADAPTER_CONFIG} does not adapt")
    up, down = tensors["B"], tensors["A"]
    rank = values.count(config.own_value("rank_pattern", module) or config.document.get("r"))
    if not up.shape[1] == down.shape[0] == rank <= MAX_RANK:
        raise InputError(
            f"{source}: the factors of {module} have the ranks {down.shape[0]} and {up.shape[1]}, where "
            f"{ADAPTER_CONFIG} gives {rank} and the limit is {MAX_RANK:,}"
        )
    alpha = config.own_value("alpha_pattern", module)
    divisor = math.sqrt(rank) if config.document.get("use_rslora") else rank
    return FactorPair(up, down, divisor, values.optional(values.positive)(alpha))


def _checked_vocab(shape: tuple[int, int], rule: Rule, sizes: Sizes, module: str, source: str) -> int:
    """The vocabulary that a tensor of this shape has, which alone may be larger than the base's."""
    axes = HF.matrix_axes(rule)
    vocab = shape[axes.index(VOCAB)] if VOCAB in axes else sizes.vocab
    wanted = tuple(map(replace(sizes, vocab=min(max(vocab, sizes.vocab), MAX_AXIS)).length, axes))
    if shape != wanted:
        raise InputError(
            f"{source} is not an adapter of this base: it gives {module} the shape {list(shape)}, where "
            f"{list(wanted)} is needed"
        )
    return vocab
