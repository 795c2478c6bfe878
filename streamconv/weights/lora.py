"""LoRA: two thin factors beside or in place of a kernel, whose product is added to it.

Two forks write them, with opposite conventions for a kernel of [in, out] and rank r:

    antra-tess's   lora_A [in, r]   lora_B [r, out]   scale lora_alpha / r
    hxssgaa's      lora_A [r, in]   lora_B [out, r]   scale 2, whatever its config says
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from streamconv.arrays import Array
from streamconv.dtypes import BY_LABEL, to_float
from streamconv.errors import InputError, Remedy, SettingError, some_of
from streamconv.families.rules import ATTENTION_OUT, DOWN, GATE, KEY, QUERY, UP, VALUE
from streamconv.settings.claims import Setting
from streamconv.sources.metadata import Metadata
from streamconv.views import StoredArray, Weight
from streamconv.weights.matching import Place, Weights, places, view_of

ALPHA = "lora_alpha"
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
    values = to_float(factor.view.read(), factor.view.dtype).astype(np.float64)
    values = values.T if factor.transposed else values
    with np.errstate(all="ignore"):
        largest = np.maximum(values.max(rank_axis, keepdims=True), -values.min(rank_axis, keepdims=True))
        unit = np.ldexp(1.0, np.frexp(largest)[1] - bits)
        values /= unit
        np.rint(values, out=values)
        values *= unit
    return values


@dataclass(frozen=True)
class Adapter:
    products: dict[Place, LowRank]
    alpha: Setting


def is_factor(name: str) -> bool:
    return name.rpartition("/")[2] in _FACTORS


def match_adapter(
    arrays: Mapping[str, StoredArray],
    base: Weights,
    source: str,
    metadata: Metadata | None,
    alpha: Setting | None,
) -> Adapter:
    """`arrays` are the factors alone."""
    config = metadata.config if metadata else {}
    names = {
        (rule.role, layer): [
            f"{rule.easylm.format(layer=layer).removesuffix('kernel')}{end}" for end in _FACTORS
        ]
        for rule, layer in places(base.family, base.sizes.layers)
        if rule.in_layers and rule.transposed
    }
    adapted = {role for (role, _), pair in names.items() if pair[0] in arrays or pair[1] in arrays}
    for switch, roles in _GROUPS.items():
        adapted.update(roles if config.get(switch) is True or adapted.intersection(roles) else ())
    names = {place: pair for place, pair in names.items() if place[0] in adapted}
    expected = [name for pair in names.values() for name in pair]
    unknown, missing = sorted(arrays.keys() - expected), [name for name in expected if name not in arrays]
    if unknown:
        raise InputError(f"{source} has LoRA tensors that its base has no place for: {some_of(unknown)}")
    if missing:
        raise InputError(f"{source} is missing {some_of(missing)}. It was cut short, or is for another base")

    rank = min(arrays[expected[0]].shape, default=0)
    if not 0 < rank <= MAX_RANK or any(array.dtype not in BY_LABEL for array in arrays.values()):
        raise InputError(
            f"{source}: LoRA tensors must be floats, of a rank from 1 to the limit of {MAX_RANK:,}"
        )
    like_kernel = _is_like_kernel(arrays, names, base, rank, source)
    if metadata and config.get("lora_rank", rank) != rank:
        raise InputError(
            f"{metadata.name} has another lora_rank than the {rank} of {source}. It seems to be from another "
            "run; pass --no-metadata to ignore it"
        )
    alpha = alpha or (
        _stated_alpha(metadata) if like_kernel else Setting(_FIXED_SCALE * rank, "fixed in the trainer")
    )

    def factor(name: str) -> Weight:
        return Weight(name, view_of(arrays[name])[0], transposed=like_kernel)

    return Adapter(
        {place: LowRank(factor(b), factor(a), alpha.value / rank) for place, (a, b) in names.items()}, alpha
    )


def _is_like_kernel(
    arrays: Mapping[str, StoredArray], names: Mapping[Place, list[str]], base: Weights, rank: int, source: str
) -> bool:
    """Whether the factors are oriented as a Flax kernel is."""
    possible = {True, False}
    for place, pair in names.items():
        (outputs, inputs), found = base.stored[place].shape, [arrays[name].shape for name in pair]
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


def _stated_alpha(metadata: Metadata | None) -> Setting:
    alpha = metadata.config.get(ALPHA) if metadata else None
    if metadata and isinstance(alpha, (int, float)) and 0 < alpha < float("inf"):
        return Setting(float(alpha), metadata.name)
    raise SettingError(
        "only its metadata holds an adapter's lora_alpha, and none gives it", Remedy({ALPHA: "VALUE"})
    )


def with_layout(product: LowRank, interleaved_head: int | None) -> LowRank:
    return replace(product, up=replace(product.up, interleaved_head=interleaved_head))
