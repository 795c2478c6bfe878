"""Telling a weight diff from a whole model, and its base from any other model of its shapes.

A whole model's weights stay like those of its base, while a diff's are smaller and unlike them. The other
signs rest on rounding. Two nearby 16-bit values differ by a number with few significant bits, so a diff's
values are coarser than any model's. And adding the right base gives back the tuned model, so if that was
saved in 16 bits, every sum is a 16-bit value.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import to_float
from streamconv.basics.errors import InputError
from streamconv.families.matching import Weights
from streamconv.families.rules import ATTENTION_OUT, DOWN, FINAL_NORM, UP, VALUE
from streamconv.formats.views import Weight

# A model's final norm starts at 1 and mostly grows. A diff's is within a few hundredths of 0.
_DIFF_NORM_LIMIT = 0.25
_NORM_SAMPLE = 65_536
# Not the query or the key, whose order depends on the rotary layout.
_SAMPLED_ROLES = (VALUE, ATTENTION_OUT, UP, DOWN)
_ENOUGH_VALUES = 30_000
# SmolLM2's Instruct model has a cosine of 0.995 with its base, and of 0.01 with SmolLM, which has its shapes.
_UNRELATED_COSINE = 0.05
_SETTINGS_ONLY = "To take only that model's settings and tokenizer, give it with --config and --tokenizer"

_BF16_BITS, _FP16_BITS = 8, 11  # Significant bits, with the leading 1.
_FP16_LEAST_NORMAL = 2.0**-14  # Below this, fp16 has fewer of them.
# In a model, the last bit is 0 in half of the values, and so is the bit before it in half of those. In a diff
# both shares are higher.
_LEAST_SHARE_SPARING_A_BIT, _LEAST_SHARE_SPARING_ANOTHER = 0.55, 0.57
_LEAST_VALUES, _LEAST_DISTINCT_VALUES = 2000, 200  # A quantized model's few values could be coarse by chance.
_LEAST_SUMS, _NEARLY_ALL = 100, 0.8  # Of so many, a half does not reach this share by chance.


def corner_values(weight: Weight, rows: int, columns: int) -> Array:
    return to_float(np.ascontiguousarray(weight.corner(rows, columns)), weight.view.dtype)


def _has_norm_near_zero(weights: Weights) -> bool | None:
    """None for a family whose norms cannot tell: Gemma's start at 0, and OLMo's have no weights."""
    if not (weights.family.anatomy.norm_starts_at_one and weights.has(FINAL_NORM)):
        return None
    with np.errstate(all="ignore"):
        norm = corner_values(weights.stored[FINAL_NORM, None], 1, _NORM_SAMPLE)
        return bool(abs(norm.mean(dtype=np.float64)) < _DIFF_NORM_LIMIT)


def _sign_of_a_diff(weights: Weights) -> str | None:
    near_zero = _has_norm_near_zero(weights)
    if near_zero:
        return "its final norm is centred on 0, where a model's is near 1"
    with np.errstate(all="ignore"):
        if near_zero is None and _are_coarse(_pooled_sample(weights)[0]):
            return "its values have as few significant bits as the differences of two models have"
    return None


def require_whole_model(source: str, weights: Weights) -> None:
    if sign := _sign_of_a_diff(weights):
        raise InputError(
            f"{source} seems to be a weight diff, which is no working model by itself: {sign}. "
            "Give the model that it was made from with --base MODEL. If it is a whole model, "
            "pass --no-diff-check"
        )


def require_whole_base(base: str, weights: Weights) -> None:
    if sign := _sign_of_a_diff(weights):
        raise InputError(
            f"the base {base} seems to be a diff itself: {sign}. Give the whole model as --base, and the "
            "diff as SOURCE. To use this base anyway, pass --no-diff-check"
        )


def require_same_shapes(source: str, weights: Weights, base: str, of_base: Weights) -> None:
    """Apart from the vocabulary and the head, which training may change."""
    if replace(of_base.sizes, vocab=weights.sizes.vocab) != weights.sizes:
        raise InputError(
            f"{base} is not the base of {source}: their shapes differ ({of_base.summary()} against "
            f"{weights.summary()}). Give the model that it was trained from. {_SETTINGS_ONLY}"
        )


def is_diff_over(source: str, weights: Weights, base: str, of_base: Weights, is_checked: bool) -> bool:
    """Whether the base is to be added. If not, the source is a whole model that was trained from it."""
    own, bases = _pooled_sample(weights, of_base)
    with np.errstate(all="ignore"):
        relative_size = np.linalg.norm(own) / np.linalg.norm(bases)
        cosine = own @ bases / (np.linalg.norm(own) * np.linalg.norm(bases))
        is_related = cosine > _UNRELATED_COSINE + 3 / np.sqrt(own.size)  # With three standard errors.
        near_zero = _has_norm_near_zero(weights)
        if near_zero is None:
            seems_a_diff = not relative_size > 0.5 or _are_coarse(own) or _is_the_base(own, bases) is True
        else:
            seems_a_diff = near_zero
    is_much_alike = cosine > 0.5 and relative_size > 0.5  # No diff is, whatever else it looks like.
    if is_much_alike or (is_related and not seems_a_diff):
        return False
    if seems_a_diff or not is_checked:
        return True
    raise InputError(
        f"{source} seems to be a whole model that was not trained from {base}: the cosine between samples "
        f"of their weights is {cosine:.2f}, as between unrelated models. {_SETTINGS_ONLY}. If SOURCE is a "
        "diff that is to be added to it, pass --no-diff-check"
    )


def require_every_weight(source: str, diff: Weights, base: str, of_base: Weights) -> None:
    if of_base.sizes.vocab > diff.sizes.vocab or not of_base.stored.keys() >= diff.stored.keys():
        raise InputError(
            f"{base} is not the base of the diff {source}: their shapes differ "
            f"({of_base.summary()} against {diff.summary()}). Give the model that the diff was made from"
        )


def require_diff_of(source: str, diff: Weights, base: str, of_base: Weights) -> bool:
    """Refuses a wrong base. Returns True if this one is confirmed, and False if the sums cannot tell."""
    # Each matrix by itself: a base may be wrong in only a few, as when a LoRA has been merged into it.
    verdicts = [_is_the_base(changes, bases) for changes, bases in _samples(diff, of_base)]
    if False not in verdicts:
        return True in verdicts
    raise InputError(
        f"nothing confirms that {base} is the base of the diff {source}. Adding the right base to this diff "
        "would give exact 16-bit values, and adding this one does not. Give the model that the diff was made "
        "from, in the dtype that it had then. To add them anyway, pass --no-diff-check"
    )


def _is_the_base(changes: Array, bases: Array) -> bool | None:
    """None if the sums cannot tell. No file says in which type the tuned model was saved, so try both."""
    if changes.size < _LEAST_SUMS:
        return None
    for bits in (_BF16_BITS, _FP16_BITS):
        distances = _distances_of_sums(changes, bases, bits)
        misses, are_enough = distances[distances > 0], distances.size >= _LEAST_SUMS
        if not misses.size:
            return True if are_enough else None
        if are_enough and misses.size < distances.size / 2:
            # That is no chance, so this is the type. The sums with a sibling of the base miss by half a step
            # or so. A 16-bit model that was then barely trained in float32 misses by far less.
            return False if np.median(misses) >= 1 / 4 else None
    # Few sums fit. Either this is an unrelated model, or the tuned model was in float32.
    return False if _is_of_16_bit_models(changes, bases) else None


def _is_of_16_bit_models(changes: Array, bases: Array) -> bool:
    """Then nearly every small change has a last bit of 0. With a model in float32 only half of them have.

    The very smallest are left out, for which float32 itself, or a diff in fp16, runs out of bits.
    """
    bits, size, weight = _significant_bits(changes), abs(changes), abs(bases)
    small = bits[(weight / 1000 < size) & (size < weight / 16) & (size >= _FP16_LEAST_NORMAL)]
    return bool(small.size >= _LEAST_SUMS and np.mean(small < min(bits.max(), _FP16_BITS)) > _NEARLY_ALL)


def _distances_of_sums(changes: Array, bases: Array, bits: int) -> Array:
    """From each sum to the nearest value of so many bits, in steps between such values.

    It is 0 if the rounding of the diff itself explains it. Sums are left out where that rounding hides the
    change, or would explain more than one in four by chance.
    """
    sums = changes + bases
    step = _last_place(sums, bits)
    # Whatever has passed through fp16 has lost its bits below 2**-24, and either model may have.
    rounding = np.maximum(_last_place(changes, _significant_bits(changes).max()), 2.0**-23)
    distances = abs(sums - np.rint(sums / step) * step)
    can_tell = (rounding < abs(changes)) & (2 * rounding <= step / 4) & (sums != 0)
    in_steps: Array = np.where(distances < rounding, 0, distances / step)[can_tell]
    return in_steps


def _samples(*models: Weights) -> Iterator[Array]:
    """For each of a few matrices, a row of values from each model. They are finite, and not 0 in the first.

    Where a diff is 0, training left the weight alone, and any base would pass.
    """
    last = models[0].sizes.layers - 1
    layers = dict.fromkeys((last, 0, last // 2))
    for place in ((role, layer) for role in _SAMPLED_ROLES for layer in layers):
        # Stored rows are read whole, so take a corner that is long in the direction of those rows.
        weight = models[-1].stored[place]
        outputs = min(weight.shape[0], 4096) if weight.transposed else 96
        inputs = min(_ENOUGH_VALUES // outputs + 1, 96)
        found = np.array([corner_values(model.stored[place], outputs, inputs).ravel() for model in models])
        yield found[:, (found[0] != 0) & np.isfinite(found).all(axis=0)].astype(np.float64)


def _pooled_sample(*models: Weights) -> Array:
    values = np.empty((len(models), 0))
    for sample in _samples(*models):
        values = np.hstack([values, sample])
        if values.shape[1] >= _ENOUGH_VALUES:
            break
    return values


def _last_place(values: Array, bits: int) -> Array:
    """What the last of so many significant bits is worth in each value."""
    worth: Array = np.ldexp(1.0, np.frexp(values)[1] - bits)
    return worth


def _significant_bits(values: Array) -> Array:
    """From the first 1 to the last: 1 for 0.5 or 8, and 3 for 5. No value may be 0."""
    digits = np.ldexp(np.frexp(np.abs(values))[0], 53).astype(np.int64)
    last_one = digits & -digits
    bits: Array = 53 - np.log2(last_one).astype(int)
    return bits


def _are_coarse(values: Array) -> bool:
    """Whether they have fewer significant bits than those of a model that was rounded to bf16 or coarser.

    The last bit alone could mislead. Ties are rounded to even, so in the average of two bf16 models it is 0
    three times in four.
    """
    if values.size < _LEAST_VALUES or np.unique(np.abs(values)).size < _LEAST_DISTINCT_VALUES:
        return False
    bits = _significant_bits(values)
    available = min(bits.max(), _BF16_BITS)
    spare_one, spare_two = np.mean(bits <= available - 1), np.mean(bits <= available - 2)
    return bool(
        spare_one > _LEAST_SHARE_SPARING_A_BIT and spare_two > _LEAST_SHARE_SPARING_ANOTHER * spare_one
    )
