"""What trained query weights show of the head size and the rotary layout.

Each rotary frequency learns a scale of its own, the same in every head. So the norms of the query's outputs
repeat: with the head size where a pair's two halves are neighbours, and with half of it where they
are half a head apart. Random weights show no period.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import to_float
from streamconv.basics.errors import Remedy, SettingError
from streamconv.basics.sizes import MIB
from streamconv.families.family import Model, Rotary
from streamconv.families.matching import META, Weights
from streamconv.families.rules import QUERY

_MOST_LAYERS, _MOST_INPUTS, _MOST_BYTES = 8, 64, 4 * MIB
_LONGEST_PERIOD = 512
_LEAST_REPEATS = 6
# A period counts if it explains this share of the variance, and is this many standard errors above chance.
_LEAST_SHARE, _LEAST_CERTAINTY = 0.04, 6.5
# A multiple of the true period explains as much as it does, and half of the true period far less.
_AS_MUCH, _FAR_LESS = 0.8, 0.5


@dataclass(frozen=True)
class RotaryPattern:
    period: int
    shares: dict[int, float]  # Of the variance, for each period that was tried.

    def contradict(self, expected: int) -> bool:
        if expected == self.period or expected not in self.shares:
            return False
        return expected % self.period == 0 or self.shares[expected] < _FAR_LESS * self.shares[self.period]


def _log_norms(weights: Weights) -> Array:
    """A row for each sampled layer, with a value for each of the query's outputs."""
    layers = sorted(set(np.linspace(0, weights.sizes.layers - 1, _MOST_LAYERS).round().astype(int).tolist()))
    rows = []
    for layer in layers:
        weight = weights.stored[QUERY, layer]
        # Stored rows are read whole, which gives a few inputs of every output, or the first few outputs.
        lines = max(_MOST_BYTES // len(layers) // weight.view.row_bytes, 1)
        outputs, inputs = weight.shape
        bits = (
            weight.corner(outputs, min(lines, _MOST_INPUTS))
            if weight.transposed
            else weight.corner(lines, inputs)
        )
        values = to_float(np.ascontiguousarray(bits), weight.view.dtype).astype(np.float32, copy=False)
        rows.append(np.log(np.einsum("ij,ij->i", values, values), dtype=np.float64))
    return np.array([row for row in rows if np.isfinite(row).all()])


def _stretches(profile: Array, period: int) -> Array:
    stretches = profile[:, : profile.shape[1] // period * period].reshape(-1, period)
    centred: Array = stretches - stretches.mean(axis=1, keepdims=True)  # Heads differ in overall scale.
    return centred


def _agreement(stretches: Array) -> float:
    """The sum of the dot products of all pairs of different stretches."""
    return float(np.square(stretches.sum(axis=0)).sum() - np.square(stretches).sum())


def _is_certain(stretches: Array) -> bool:
    """Whether the agreement is far above what flipping each stretch's sign at random would give."""
    all_squared_products = np.square(np.einsum("ij,ik->jk", stretches, stretches)).sum()
    chance_variance = 2 * (all_squared_products - np.square(np.square(stretches).sum(axis=1)).sum())
    return bool(_agreement(stretches) ** 2 > _LEAST_CERTAINTY**2 * chance_variance)


def read_rotary_pattern(weights: Weights) -> RotaryPattern | None:
    if not weights.stored:
        return None
    with np.errstate(all="ignore"):
        profile = _log_norms(weights)
    variance = float(profile.var(axis=1).mean()) if profile.size else 0
    if not variance:
        return None
    shares, certain = {}, []
    for period in range(2, min(profile.shape[1], _LONGEST_PERIOD) + 1):
        if weights.sizes.kv_width % period == 0 and profile.size // period >= _LEAST_REPEATS:
            stretches = _stretches(profile, period)
            shares[period] = _agreement(stretches) / stretches.size / (len(stretches) - 1) / variance
            if shares[period] >= _LEAST_SHARE and _is_certain(stretches):
                certain.append(period)
    if not certain:
        return None
    best = max(certain, key=shares.__getitem__)
    period = next(
        period for period in shares if best % period == 0 and shares[period] >= _AS_MUCH * shares[best]
    )
    # Part of a period shows too, and the whole of it may be too long for the outputs that were read.
    all_were_read = profile.shape[1] == weights.sizes.query_width
    is_whole = shares[period] >= _AS_MUCH * shares[2 * period] if 2 * period in shares else all_were_read
    return RotaryPattern(period, shares) if period in certain and is_whole else None


def _has_choice_of_layout(weights: Weights) -> bool:
    return weights.is_checkpoint and not weights.own_layout and "rope_layout" in weights.family.specs()


def _readings(weights: Weights, pattern: RotaryPattern, stated_head_dim: int | None = None) -> list[Remedy]:
    """The settings that fit. Interleaved heads have the period of half-layout heads twice their size."""
    family, has_choice = weights.family, _has_choice_of_layout(weights)
    is_interleaved = weights.naming is META or weights.own_layout == "interleaved"
    layouts = [True, False] if has_choice else [family.anatomy.rotary is Rotary.NEIGHBOURS or is_interleaved]
    readings: list[Remedy] = []
    for neighbours in layouts:
        head_dim = pattern.period * (1 if neighbours else 2)
        if head_dim % 2 == 0 and weights.sizes.kv_width % head_dim == 0:
            heads = {family.config_name("num_attention_heads"): str(weights.sizes.query_width // head_dim)}
            layout = f"--rope-layout {'interleaved' if neighbours else 'half'} " if has_choice else ""
            reading = Remedy(heads, f"{layout}(heads of {head_dim})")
            # A head count that somebody stated is likelier right than the layout.
            readings.insert(0 if head_dim == stated_head_dim else len(readings), reading)
    return readings


def describe_pattern(weights: Weights, pattern: RotaryPattern | None) -> str:
    if pattern is None:
        return ""
    fitting = " or ".join(remedy.spelled({}) for remedy in _readings(weights, pattern))
    return f"The query weights repeat a pattern every {pattern.period} outputs" + (
        f", which fits {fitting}" if fitting else ""
    )


def refuse_contradiction(weights: Weights, model: Model, pattern: RotaryPattern | None) -> None:
    neighbours = model.anatomy.rotary is Rotary.NEIGHBOURS or weights.is_interleaved(model)
    expected = model.head_dim if neighbours else model.head_dim // 2
    if pattern and pattern.contradict(expected):
        raise SettingError(
            f"the trained weights contradict the settings. With {model.num_attention_heads} heads in the "
            f"{'interleaved' if neighbours else 'half'} rotary layout, the query weights would repeat a "
            f"pattern every {expected} outputs, but they repeat it every {pattern.period}",
            *_readings(weights, pattern, model.head_dim),
            hint="If the settings are right all the same, pass --no-weight-check",
        )
