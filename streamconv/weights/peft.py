"""PEFT's LoRA adapters: which weight each tensor belongs to, and what it does there.

    MODULE.lora_A.weight, lora_B.weight            add B @ A
    MODULE.lora_embedding_A, _B                    add the transpose of B @ A
    MODULE.token_adapter.trainable_tokens_delta    replaces the rows of some tokens
    MODULE.weight, or .bias                        replaces the base's

A whole tensor is either one that was trained (modules_to_save), or the base's own as it was in training. peft
saves the second kind where the vocabulary was resized or the module was adapted.

In a tied model the embedding and the head start from one matrix, whichever of the two it was saved as, and
share any trained rows. Each may then be replaced or added to by itself. The merged model stays tied if the
two come out the same.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamconv.basics.arrays import split
from streamconv.basics.errors import InputError, some_of
from streamconv.families import values
from streamconv.families.matching import HF, MAX_AXIS, Place, Weights, places, view_of
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD, VOCAB, Rule, Sizes
from streamconv.formats.hf_folder import ADAPTER_CONFIG
from streamconv.formats.views import StoredArray, Weight
from streamconv.settings.facts import ALPHA, ARCHITECTURES, TIED, VOCAB_SIZE, Fact, Rank, facts_of
from streamconv.settings.questions import Question
from streamconv.weights.lora import MAX_RANK
from streamconv.weights.peft_config import PeftConfig
from streamconv.weights.recipe import FactorPair, Recipe, TrainedRows

PREFIX = "base_model.model."
_TENSOR = re.compile(
    re.escape(PREFIX) + r"(?P<module>.+?)(?:\.token_adapter)?\."
    r"(?:lora_(?P<embedding>embedding_)?(?P<factor>[AB])(?:\.weight)?|(?P<rows>trainable_tokens_delta)"
    r"|(?:(?P<original>base_layer|original_module)\.|modules_to_save\.)?(?P<ending>weight|bias))"
)
_EMBEDDING, _HEAD, _SCORE_HEAD = ((role, None) for role in (EMBEDDING, LM_HEAD, SCORE_HEAD))
_VALUES_AT_ONCE = 2**18


@dataclass
class _Module:
    """What the adapter holds for one weight."""

    name: str
    rule: Rule
    tensors: dict[str, Weight]  # The factors "A" and "B", "rows", and a "trained" or "original" whole tensor.


def match_adapter(
    arrays: Mapping[str, StoredArray], config: PeftConfig, source: str, recipe: Recipe, is_tied: bool
) -> Recipe:
    try:
        return _match(
            _modules(arrays, config, recipe.weights, source), config, source, recipe.weights, is_tied
        )
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise InputError(
            f"{config.name} has a rank, an alpha, an id or a pattern that is unusable: {error}"
        ) from None


def _match(
    modules: dict[Place, _Module], config: PeftConfig, source: str, base: Weights, is_tied: bool
) -> Recipe:
    pairs = {
        place: _pair(module, place[1], config, source)
        for place, module in modules.items()
        if not {"A", "B"}.isdisjoint(module.tensors)
    }
    sizes = _sizes_in_training(modules, config, base.sizes, source)
    whole = {
        place: tensor
        for place, module in modules.items()
        if (tensor := module.tensors.get("trained") or module.tensors.get("original"))
    }
    stored = base.stored | {place: whole[place] for place in whole.keys() & {_SCORE_HEAD}}
    stated: dict[str, Any] = {ALPHA: values.positive(config.document.get(ALPHA))}
    if config.is_classifier:
        stated[ARCHITECTURES] = ["ForSequenceClassification"]
    if (config.is_classifier or _SCORE_HEAD in pairs) and _SCORE_HEAD not in stored:
        raise InputError(f"{source} is for a classifier, but neither it nor its base holds a score head")
    facts = facts_of(stated, Rank.SOURCE, ADAPTER_CONFIG)

    has_language_head = not config.is_classifier and (base.has(LM_HEAD) or not base.has(SCORE_HEAD))
    ends: list[Place] = [_EMBEDDING, _HEAD] if has_language_head else [_EMBEDDING]
    whole |= {place: _starting_matrix(place, modules, base, is_tied, sizes.vocab) for place in ends}
    rows = {place: own for place in ends if (own := _trained_rows(place, modules, config, is_tied, sizes))}
    recipe = Recipe(
        replace(base, stored=stored, sizes=sizes),
        pairs=pairs,
        replacements=whole,
        trained_rows=rows,
        adapter_naming=HF,
        alpha=stated[ALPHA],
    )
    if is_tied and has_language_head and not _come_out_the_same(recipe):
        facts.append(Fact(TIED, False, Rank.SHAPES, "untied by the adapter"))
    return replace(recipe, facts=facts, questions=list(_about_unknown_rows(recipe, ends, source)))


def _modules(
    arrays: Mapping[str, StoredArray], config: PeftConfig, base: Weights, source: str
) -> dict[Place, _Module]:
    known = {HF.name_of(*place): place for place in places(base.family, base.sizes.layers)}
    found: dict[Place, _Module] = {}
    unknown = []
    for name, array in arrays.items():
        match = _TENSOR.fullmatch(name)
        place = match and known.get(f"{match['module']}.{match['ending'] or 'weight'}")
        if not (match and place) or (match["rows"] and place[0].role not in (EMBEDDING, LM_HEAD)):
            unknown.append(name[:200])
            continue
        if not (array.is_matrix or array.is_vector):
            raise InputError(
                f"{source}: {name} is {array.dtype} {list(array.shape)}, and no weight of floats"
            )
        is_trained = config.trains_whole(match["module"]) and not match["original"]
        view, is_flipped = view_of(array)
        kind = match["factor"] or ("rows" if match["rows"] else "trained" if is_trained else "original")
        if match["embedding"]:  # The transpose of B @ A is A's transpose times B's.
            kind, is_flipped = {"A": "B", "B": "A"}[kind], not is_flipped
        rule, layer = place
        module = found.setdefault((rule.role, layer), _Module(match["module"], rule, {}))
        module.tensors[kind] = Weight(name, view, is_flipped)
    if unknown or not found:
        told = f"has tensors that its base has no place for: {some_of(unknown, 3)}" if unknown else "is empty"
        raise InputError(f"{source} {told}")
    return found


def _pair(module: _Module, layer: int | None, config: PeftConfig, source: str) -> FactorPair:
    up, down = module.tensors.get("B"), module.tensors.get("A")
    if not (up and down):
        raise InputError(f"{source} holds only one of the two factors of {module.name}")
    if not config.adapts(module.name, layer):
        raise InputError(f"{source} holds factors for {module.name}, which {ADAPTER_CONFIG} does not adapt")
    rank = values.count(config.own_value("rank_pattern", module.name) or config.document.get("r"))
    if not up.shape[1] == down.shape[0] == rank <= MAX_RANK:
        raise InputError(
            f"{source}: the factors of {module.name} have the ranks {down.shape[0]} and {up.shape[1]}, where "
            f"{ADAPTER_CONFIG} gives {rank} and the limit is {MAX_RANK:,}"
        )
    alpha = config.own_value("alpha_pattern", module.name)
    divisor = math.sqrt(rank) if config.document.get("use_rslora") else rank
    return FactorPair(up, down, divisor, values.optional(values.positive)(alpha))


def _sizes_in_training(
    modules: Mapping[Place, _Module], config: PeftConfig, of_base: Sizes, source: str
) -> Sizes:
    """The base's, with the vocabulary that the adapter's tensors have. Refuses any other difference."""
    shapes = []
    for module in modules.values():
        tensors = module.tensors
        shapes += [(module, tensors[kind].shape) for kind in ("trained", "original") if kind in tensors]
        shapes += [(module, (tensors["B"].shape[0], tensors["A"].shape[1]))] if "A" in tensors else []
    vocabs = (
        shape[HF.matrix_axes(each.rule).index(VOCAB)] for each, shape in shapes if VOCAB in each.rule.axes
    )
    # Where no tensor has a row for each token, the trained ids may still show that tokens were added.
    trained = (
        id
        for each in modules.values()
        if "rows" in each.tensors
        for id in config.trained_tokens(each.name) or ()
    )
    vocab = next(vocabs, None) or max(of_base.vocab, max(trained, default=0) + 1)
    sizes = replace(of_base, vocab=min(vocab, MAX_AXIS))
    for module, shape in shapes:
        wanted = tuple(map(sizes.length, HF.matrix_axes(module.rule)))
        if module.rule.role == SCORE_HEAD and shape[0] > 1:
            raise InputError(
                f"{source} is for a classifier with {shape[0]} labels, and streamconv converts only a "
                "score head with one. Merge this adapter with peft"
            )
        if shape != wanted:
            raise InputError(
                f"{source} is not an adapter of this base: it gives {module.name} the shape {list(shape)}, "
                f"where {list(wanted)} is needed"
            )
    return sizes


def _starting_matrix(
    place: Place, modules: Mapping[Place, _Module], base: Weights, is_tied: bool, vocab: int
) -> Weight:
    """The embedding or the head as peft holds it, before rows are replaced or a product is added."""
    holders = [(place, "trained"), (place, "original")]
    holders += [(_EMBEDDING, "original"), (_HEAD, "original")] if is_tied else []
    for holder, kind in holders:
        if holder in modules and kind in modules[holder].tensors:
            return modules[holder].tensors[kind]
    return base.stored[_EMBEDDING if is_tied else place].first_rows(vocab)


def _trained_rows(
    place: Place, modules: Mapping[Place, _Module], config: PeftConfig, is_tied: bool, sizes: Sizes
) -> TrainedRows | None:
    """A tied head has the embedding's, unless the config gives it ids of its own."""
    for holder in (place, _EMBEDDING) if is_tied else (place,):
        module = modules.get(holder)
        if module and (rows := module.tensors.get("rows")) and (ids := config.trained_tokens(module.name)):
            if rows.shape != (len(ids), sizes.hidden) or not all(0 <= id < sizes.vocab for id in ids):
                raise ValueError(
                    f"trainable_token_indices does not fit {rows.name} and {sizes.vocab:,} tokens"
                )
            return TrainedRows(tuple(ids), rows)
    if place in modules and "rows" in modules[place].tensors:
        raise ValueError(f"trainable_token_indices has no ids for {modules[place].name}")
    return None


def _about_unknown_rows(recipe: Recipe, ends: Sequence[Place], source: str) -> Iterator[Question]:
    """Where only one of the two was adapted, peft does not save the other, even if it was resized."""
    vocab = recipe.weights.sizes.vocab
    for place in ends:
        trained = recipe.trained_rows.get(place)
        new_ids = set(range(recipe.replacements[place].shape[0], vocab))
        if new_ids.difference(trained.ids if trained else ()):
            yield Question(
                f"the mean in place of the {place[0]}'s new rows",
                f"{source} has {vocab:,} tokens, but peft saved no {place[0]} with all of them, so it is not "
                "known what the new rows were in training. Give the resized model with --base. To fill them "
                "with the mean of the others",
                "settings",
                f"{VOCAB_SIZE}={vocab}",
            )


def _come_out_the_same(recipe: Recipe) -> bool:
    """Whether the embedding and the head are the same matrix, with the same rows and the same product."""
    numbers, matrices = [], []
    for place in (_EMBEDDING, _HEAD):
        pair, trained = recipe.pairs.get(place), recipe.trained_rows.get(place)
        numbers.append((pair and (pair.alpha or recipe.alpha) / pair.divisor, trained and trained.ids))
        added = [*((pair.up, pair.down) if pair else ()), *((trained.rows,) if trained else ())]
        matrices.append([*added, recipe.replacements[place]])
    return numbers[0] == numbers[1] and all(map(_are_equal, *matrices))


def _are_equal(one: Weight, other: Weight) -> bool:
    if one == other or one.shape != other.shape:
        return one == other
    bands = split(one.shape[0], max(_VALUES_AT_ONCE // one.shape[1], 1))
    return all(np.array_equal(one.values(band), other.values(band)) for band in bands)
