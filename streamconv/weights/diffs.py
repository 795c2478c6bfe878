"""Telling a weight diff from a whole model, and its base from any other model of its shapes.

A whole model's weights stay like those of its base, while a diff's are smaller and unlike them. The other
signs rest on rounding. Two nearby 16-bit values differ by a number with few significant bits, so a diff's
values are coarser than any model's. And adding the right base gives back the tuned model, so the sums fit
16 bits exactly, which sums with another model seldom do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import to_float
from streamconv.basics.errors import InputError
from streamconv.families.matching import Weights
from streamconv.families.rules import ATTENTION_OUT, DOWN, FINAL_NORM, UP, VALUE, Role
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

_BF16_BITS = 8  # Significant bits, with the leading 1.
# In a model, the last bit is 0 in half of the values, and so is the bit before it in half of those. In a diff
# both shares are higher.
_LEAST_SHARE_SPARING_A_BIT, _LEAST_SHARE_SPARING_ANOTHER = 0.55, 0.57
_LEAST_VALUES, _LEAST_DISTINCT_VALUES = 2000, 200  # A quantized model's few values could be coarse by chance.

# A base is tested against stand-ins, which are bases that we know to be wrong. It beats one if its inexact
# sums are under this share of the stand-in's, and fewer by this many standard errors.
_TO_BEAT, _TO_BEAT_CLEARLY = (0.85, 4.0), (0.78, 7.0)
_LEAST_CHANGES, _LEAST_CHANGES_ALONE = 100, 1500  # In all, and to judge one kind of weight by itself.
_LIKE_COARSENESS = 0.15  # Two diffs are alike if their mean significant bits differ by less than this.
# Multiplying by this gives a diff's rounded values a full mantissa again, as the changes of training have.
_UNROUND = np.pi / 3

Rounding = Callable[[Array], Array]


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
        if near_zero is None and _are_coarse(_sample(_SAMPLED_ROLES, weights)[0]):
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
    own, bases = _sample(_SAMPLED_ROLES, weights, of_base)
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
    # A base may be wrong in one kind of weight alone, as when a LoRA has been merged into it.
    by_role = [_sample([role], diff, of_base) for role in _SAMPLED_ROLES]
    samples = [np.hstack(by_role), *(sample for sample in by_role if sample.shape[1] >= _LEAST_CHANGES_ALONE)]
    with np.errstate(all="ignore"):
        verdicts = [_is_the_base(changes, bases) for changes, bases in samples]
    if False not in verdicts:
        return bool(verdicts[0])
    raise InputError(
        f"nothing confirms that {base} is the base of the diff {source}. Adding the right base to this diff "
        "would give exact 16-bit values, and adding this one does not. Give the model that the diff was made "
        "from, in the dtype that it had then. To add them anyway, pass --no-diff-check"
    )


def _is_the_base(changes: Array, bases: Array) -> bool | None:
    """None if the sums cannot tell."""
    beats = _stand_ins_beaten(changes, bases, _TO_BEAT)
    if beats.all(axis=1).any():  # In one of the two types, it beats both stand-ins.
        return True
    if changes.size < _LEAST_CHANGES or _does_as_well_as_a_true_base(beats, changes, bases):
        return None
    return False


def _sample(roles: Sequence[Role], *models: Weights) -> Array:
    """A row of values for each model, from the same places, which are finite and not 0 in the first.

    Where a diff is 0, training left the weight alone, and any base would pass.
    """
    last = models[0].sizes.layers - 1
    layers = dict.fromkeys((last, 0, last // 2))
    values = np.empty((len(models), 0))
    for place in ((role, layer) for role in roles for layer in layers):
        if values.shape[1] >= _ENOUGH_VALUES:
            break
        # Stored rows are read whole, so take a corner that is long in the direction of those rows.
        weight = models[-1].stored[place]
        outputs = min(weight.shape[0], 4096) if weight.transposed else 96
        inputs = min(_ENOUGH_VALUES // outputs + 1, 96)
        found = np.array([corner_values(model.stored[place], outputs, inputs).ravel() for model in models])
        values = np.hstack([values, found[:, (found[0] != 0) & np.isfinite(found).all(axis=0)]])
    return values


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


def _to_bf16(values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    rounded: Array = np.ldexp(np.rint(fractions * 2**_BF16_BITS), exponents - _BF16_BITS)
    return rounded


def _to_fp16(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float64)


def _to_float32(values: Array) -> Array:
    return values.astype(np.float32).astype(np.float64)


def _fits(values: Array, rounding: Rounding) -> Array:
    values = _to_float32(values)  # A conversion adds in float32.
    fitting: Array = rounding(values) == values
    return fitting


def _rounding_of(values: Array) -> Rounding:
    """The narrowest type that holds them, whatever type the file stores them in."""
    return next((rounding for rounding in (_to_bf16, _to_fp16) if _fits(values, rounding).all()), _to_float32)


def _stand_ins_beaten(changes: Array, bases: Array, limits: tuple[float, float]) -> Array:
    """Whether the sums fit a 16-bit type more often with this base than with a stand-in for it.

    There is a row for each type, and a column for each stand-in: the base shifted by one value, which is
    like an unrelated model, and the base with its last bit flipped, which is like a close relative.
    """
    last_bits: dict[Rounding, int] = {_to_bf16: 2**16, _to_fp16: 2**13, _to_float32: 1}
    flipped = bases.astype(np.float32).view(np.uint32) ^ last_bits[_rounding_of(bases)]
    stand_ins = np.roll(bases, 1), flipped.view(np.float32)
    beats = []
    for rounding in (_to_bf16, _to_fp16):
        exact = _fits(changes + bases, rounding)
        beats.append([_misses_less(exact, _fits(changes + other, rounding), *limits) for other in stand_ins])
    return np.array(beats)


def _misses_less(exact: Array, by_chance: Array, most_misses: float, least_certainty: float) -> bool:
    misses, chance_misses = int((~exact).sum()), int((~by_chance).sum())
    error = int((exact != by_chance).sum()) ** 0.5
    return bool(misses < most_misses * chance_misses and chance_misses - misses > least_certainty * error)


def _does_as_well_as_a_true_base(beats: Array, changes: Array, bases: Array) -> bool:
    """Whether this base beats every stand-in that a true base would beat.

    That depends on the type in which the tuned model was saved, which no file says. With float32, even the
    true base beats none. So we rehearse each type: tune this base ourselves by changes of the real size,
    save the result in that type, and take the diff. This base is then the true one. If our diff is as
    coarse as the real diff, the type may be right, and the rehearsal shows what a true base achieves.
    """
    bits, stored = _significant_bits(changes), _rounding_of(changes)
    tolerance = _LIKE_COARSENESS + 5 * bits.std() / bits.size**0.5
    tuned = bases + changes * _UNROUND
    for saved in (_to_bf16, _to_fp16, _to_float32):
        our_diff = stored(saved(tuned) - bases)
        changed = (our_diff != 0) & np.isfinite(our_diff)
        if changed.any() and abs(_significant_bits(our_diff[changed]).mean() - bits.mean()) < tolerance:
            expected = _stand_ins_beaten(our_diff[changed], bases[changed], _TO_BEAT_CLEARLY)
            if beats[expected].all():
                return True
    return False
