"""Telling a weight diff from a whole model, and a diff's base from any other model of its shapes."""

from __future__ import annotations

import numpy as np

from streamconv.arrays import Array
from streamconv.dtypes import to_float
from streamconv.errors import InputError
from streamconv.families.rules import ATTENTION_OUT, DOWN, FINAL_NORM, UP, VALUE
from streamconv.views import Weight
from streamconv.weights.matching import Weights

# A model's final norm starts at 1 and mostly grows. A diff's is within a few hundredths of 0.
_DIFF_NORM_LIMIT = 0.25
_NORM_SAMPLE = 65_536
_SAMPLED_ROLES = (VALUE, ATTENTION_OUT, UP, DOWN)  # No rotary layout stands between the two files.
_ENOUGH_VALUES = 30_000
# Against each stand-in for the base, the inexact sums must be this much rarer, by this many standard errors.
_MOST_MISSES, _LEAST_CERTAINTY = 0.85, 4.0


def _corner(weight: Weight, rows: int, columns: int) -> Array:
    return to_float(np.ascontiguousarray(weight.corner(rows, columns)), weight.view.dtype)


def _looks_like_a_diff(weights: Weights) -> bool | None:
    """None for a family whose norms cannot tell."""
    if not (weights.family.norm_starts_at_one and weights.has(FINAL_NORM)):
        return None
    with np.errstate(all="ignore"):
        norm = _corner(weights.stored[FINAL_NORM, None], 1, _NORM_SAMPLE)
        return bool(abs(norm.mean(dtype=np.float64)) < _DIFF_NORM_LIMIT)


def require_whole_model(source: str, weights: Weights) -> None:
    if _looks_like_a_diff(weights):
        raise InputError(
            f"{source} seems to be a weight diff: its final norm is centred on 0, not near 1. "
            "Give the model that it was made from with --base CHECKPOINT. If it is a whole model, "
            "pass --no-diff-check"
        )


def require_whole_base(base: str, weights: Weights) -> None:
    if _looks_like_a_diff(weights):
        raise InputError(
            f"the base {base} seems to be a diff itself: its final norm is centred on 0. "
            "To add them anyway, pass --no-diff-check"
        )


def require_same_shapes(source: str, diff: Weights, base: str, weights: Weights) -> None:
    if weights.sizes != diff.sizes or not weights.stored.keys() >= diff.stored.keys():
        raise InputError(
            f"{base} is not the base of the diff {source}: their shapes differ "
            f"({weights.summary()} against {diff.summary()}). Give the model that the diff was made from"
        )


def require_diff_of(source: str, diff: Weights, base: str, weights: Weights) -> None:
    if _looks_like_a_diff(diff) is False:
        raise InputError(
            f"{source} seems to be a whole model, not a diff: its final norm is far from 0. "
            "SOURCE is the diff and --base the model. To add them anyway, pass --no-diff-check"
        )
    require_whole_base(base, weights)
    with np.errstate(all="ignore"):
        confirmed = _sums_confirm(*_sample(diff, weights))
    if not confirmed:
        raise InputError(
            f"nothing confirms that {base} is the base of {source}: their sums land on 16-bit values no more "
            "often than chance would have it. Give the model that the diff was made from. If this is that "
            "model, and the tuned one was saved in float32, which leaves no such sign, pass --no-diff-check"
        )


def _sample(diff: Weights, base: Weights) -> tuple[Array, Array]:
    last = diff.sizes.layers - 1
    changes, bases = np.empty(0), np.empty(0)
    for place in ((role, layer) for role in _SAMPLED_ROLES for layer in dict.fromkeys((last, 0, last // 2))):
        if changes.size < _ENOUGH_VALUES:
            # Stored rows are read whole, so two files that lie the same way round share far more of them.
            outputs = min(diff.stored[place].shape[0], 4096) if base.stored[place].transposed else 96
            corner = outputs, min(_ENOUGH_VALUES // outputs + 1, 96)
            change, original = (_corner(side.stored[place], *corner).ravel() for side in (diff, base))
            changed = change != 0  # Training left the others alone, and any base would pass there.
            changes, bases = np.append(changes, change[changed]), np.append(bases, original[changed])
    return changes, bases


def _fits_bf16(values: Array) -> Array:
    result: Array = values.astype(np.float32).view(np.uint32) % 2**16 == 0
    return result


def _fits_fp16(values: Array) -> Array:
    result: Array = values.astype(np.float32).astype(np.float16) == values.astype(np.float32)
    return result


def _sums_confirm(changes: Array, bases: Array) -> bool:
    """A model that was saved in 16 bits is its base plus its diff, so the right sums fit 16 bits exactly.

    Two stand-ins show what chance would give: the base shifted by one value, which is like an unrelated
    model, and the base with its last bit flipped, which is like a close relative.
    """
    last_bit = 2**16 if _fits_bf16(bases).all() else 2**13 if _fits_fp16(bases).all() else 1
    stand_ins = np.roll(bases, 1), (bases.astype(np.float32).view(np.uint32) ^ last_bit).view(np.float32)
    return any(
        all(_misses_less(fits(changes + bases), fits(changes + other)) for other in stand_ins)
        for fits in (_fits_bf16, _fits_fp16)
    )


def _misses_less(exact: Array, by_chance: Array) -> bool:
    misses, chance_misses = int((~exact).sum()), int((~by_chance).sum())
    error = int((exact != by_chance).sum()) ** 0.5
    return bool(misses < _MOST_MISSES * chance_misses and chance_misses - misses > _LEAST_CERTAINTY * error)
