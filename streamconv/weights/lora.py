"""LoRA: two thin factors beside or in place of a kernel, whose product is added to it.

Two forks write them, with opposite conventions for a kernel of [in, out] and rank r:

    antra-tess's   lora_A [in, r]   lora_B [r, out]   scale lora_alpha / r
    hxssgaa's      lora_A [r, in]   lora_B [out, r]   scale 2, whatever its config says
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import BY_LABEL
from streamconv.basics.errors import IncompleteError, InputError, some_of
from streamconv.families import Family
from streamconv.families.matching import EASYLM, Weights, check_layer_count, places, view_of
from streamconv.families.rules import (
    ATTENTION_OUT,
    DOWN,
    GATE,
    KEY,
    QUERY,
    UP,
    VALUE,
    Rule,
    Sizes,
)
from streamconv.formats.views import StoredArray, Weight
from streamconv.settings.decide import highest
from streamconv.settings.facts import ALPHA, Doubt, Fact, Rank
from streamconv.settings.metadata import Metadata
from streamconv.weights.recipe import Adapter, FactorPair, Recipe

MAX_RANK = 1024

_FACTORS = ("lora_A", "lora_B")
_FIXED_SCALE = 2.0
# A trainer adapts each group whole, in every layer, and its metadata may say which.
_GROUPS = {"lora_attn": (QUERY, KEY, VALUE, ATTENTION_OUT), "lora_mlp": (GATE, UP, DOWN)}


@dataclass(frozen=True)
class LowRank:
    """As transformers has the weight, this adds scale * up @ down."""

    up: Weight
    down: Weight
    scale: float

    @property
    def factor_bytes(self) -> int:
        """What `factors` may take."""
        return (
            8
            * self.down.shape[0]
            * (self.up.shape[0] + self.down.shape[1] + max(self.up.shape + self.down.shape))
        )

    def factors(self) -> tuple[Array, Array]:
        """`up` and `down`, rounded so that their product in float64 is exact.

        The merge then gives the same bits however a matrix library orders its sums. What is rounded away
        is about 2**-22 of a row's largest value, as much as a float32 product would lose.
        """
        bits = (53 - (self.down.shape[0] - 1).bit_length()) // 2
        return _on_a_grid(self.up, 1, bits), _on_a_grid(self.down, 0, bits)


def _on_a_grid(factor: Weight, rank_axis: int, bits: int) -> Array:
    values = factor.values(range(factor.shape[0])).astype(np.float64)
    with np.errstate(all="ignore"):
        largest = np.maximum(values.max(rank_axis, keepdims=True), -values.min(rank_axis, keepdims=True))
        unit = np.ldexp(1.0, np.frexp(largest)[1] - bits)
        values /= unit
        np.rint(values, out=values)
        values *= unit
    return values


def is_factor(name: str) -> bool:
    return name.rpartition("/")[2] in _FACTORS


def adapter_in(arrays: Mapping[str, StoredArray], source: str, metadata: Metadata | None) -> Adapter | None:
    factors = {name: array for name, array in arrays.items() if is_factor(name)}
    base = metadata and metadata.base_location
    hint = f"Its metadata names {base}. " if base else ""
    hint += "Or write the adapter alone, for PEFT, with `streamconv convert --adapter`"
    return (
        Adapter(factors.keys(), partial(_match_factors, factors, source, metadata), hint) if factors else None
    )


def weights_without_values(source: str, family: Family, facts: Sequence[Fact]) -> Weights:
    """The shapes of an adapter's base, for writing the adapter alone."""
    of_files = [fact for fact in facts if not fact.is_typed]  # A typed size cannot change the base.
    found = (highest(of_files, key) or highest(facts, key) for key in family.specs())
    stated = {fact.key: fact.value for fact in found if fact}
    needed = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if not all(isinstance(stated.get(key), int) for key in needed):
        raise InputError(
            f"{source} holds only LoRA tensors, and no metadata describes the model that they adapt. Give "
            "that model's config.json with --config, or the model itself with --base"
        )
    vocab, hidden, ffn, layers, heads = (stated[key] for key in needed)
    check_layer_count(layers, source)
    kv_width = hidden // heads * stated.get("num_key_value_heads", heads)
    return Weights(family, EASYLM, Sizes(vocab, hidden, ffn, layers, hidden, kv_width), stored={})


def _match_factors(
    arrays: Mapping[str, StoredArray], source: str, metadata: Metadata | None, recipe: Recipe, is_tied: bool
) -> Recipe:
    """`arrays` are the factors alone. They never touch the embedding or the head."""
    config, base = metadata.config if metadata else {}, recipe.weights
    names = {
        (rule, layer): [EASYLM.name_of(rule, layer).removesuffix("kernel") + factor for factor in _FACTORS]
        for rule, layer in places(base.family, base.sizes.layers)
        if rule.in_layers and rule.transposed
    }
    adapted = {rule.role for (rule, _), pair in names.items() if pair[0] in arrays or pair[1] in arrays}
    for switch, roles in _GROUPS.items():
        if config.get(switch) is True or adapted.intersection(roles):
            adapted.update(roles)
    names = {(rule, layer): pair for (rule, layer), pair in names.items() if rule.role in adapted}
    expected = [name for pair in names.values() for name in pair]
    unknown, missing = sorted(arrays.keys() - expected), [name for name in expected if name not in arrays]
    if unknown:
        raise InputError(f"{source} has LoRA tensors that its base has no place for: {some_of(unknown)}")
    if missing:
        raise IncompleteError(
            f"{source} is missing {some_of(missing)}. It was cut short, or is for another base"
        )

    rank = min(arrays[expected[0]].shape, default=0)
    if not 0 < rank <= MAX_RANK or any(array.dtype not in BY_LABEL for array in arrays.values()):
        raise InputError(
            f"{source}: LoRA tensors must be floats, of a rank from 1 to the limit of {MAX_RANK:,}"
        )
    like_kernel = _is_like_kernel(arrays, names, base.sizes, rank, source)
    if metadata and config.get("lora_rank", rank) != rank:
        raise InputError(
            f"{metadata.name} has another lora_rank than the {rank} of {source}. It seems to be from another "
            "run; pass --no-metadata to ignore it"
        )

    def factor(name: str) -> Weight:
        return Weight(name, view_of(arrays[name])[0], transposed=like_kernel)

    pairs = {
        (rule.role, layer): FactorPair(factor(up), factor(down), rank)
        for (rule, layer), (down, up) in names.items()
    }
    fixed = Fact(ALPHA, _FIXED_SCALE * rank, Rank.RUN, "fixed in the trainer")
    alpha = _stated_alpha(metadata) if like_kernel else fixed
    return replace(recipe, pairs=pairs, adapter_naming=EASYLM, facts=[alpha])


def _is_like_kernel(
    arrays: Mapping[str, StoredArray],
    names: Mapping[tuple[Rule, int | None], list[str]],
    sizes: Sizes,
    rank: int,
    source: str,
) -> bool:
    """Whether the factors are oriented as a Flax kernel is."""
    possible = {True, False}
    for (rule, _), pair in names.items():
        (inputs, outputs), found = sizes.shape(rule), [arrays[name].shape for name in pair]
        shapes = {True: [(inputs, rank), (rank, outputs)], False: [(rank, inputs), (outputs, rank)]}
        possible = {convention for convention in possible if shapes[convention] == found}
        if not possible:
            raise InputError(
                f"{source} is not an adapter of this base: {pair[0]} and lora_B have shapes "
                f"{list(found[0])} and {list(found[1])}, where the base's kernel has {[inputs, outputs]}"
            )
    if len(possible) > 1:
        raise InputError(f"{source}: its LoRA tensors are square, so nothing shows how they multiply")
    return possible.pop()


def _stated_alpha(metadata: Metadata | None) -> Fact:
    alpha = metadata.config.get(ALPHA) if metadata else None
    if metadata and isinstance(alpha, (int, float)) and 0 < alpha < float("inf"):
        return Fact(ALPHA, float(alpha), Rank.RUN, metadata.name)
    reason = f"nothing states the adapter's {ALPHA}, which only its run's metadata holds"
    return Fact(ALPHA, Doubt(reason, (("VALUE", ""),)), Rank.DEFAULT, "default")
