"""What trained query weights show of the head size and the rotary layout.

Each rotary frequency learns a scale of its own, the same in every head. So the norms of wq's outputs
repeat: with the head size where a pair's two halves are neighbours, and with half of it where they
are half a head apart. Random weights show no period.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamconv.arrays import Array
from streamconv.dtypes import to_float
from streamconv.errors import Remedy, SettingError
from streamconv.families.family import Model
from streamconv.families.rules import QUERY
from streamconv.settings.claims import config_name
from streamconv.sizes import MIB
from streamconv.weights.matching import EASYLM, Weights

_MOST_LAYERS, _MOST_INPUTS, _MOST_BYTES = 8, 64, 4 * MIB
_LONGEST_PERIOD = 512
_LEAST_REPEATS = 6
# A period counts if it explains this share of the variance, and is this many standard errors above chance.
_LEAST_SHARE, _LEAST_CERTAINTY = 0.04, 6.5
# A multiple of the true period explains as much as it does, and half of the true period far less.
_AS_MUCH, _FAR_LESS = 0.8, 0.5


@dataclass(frozen=True)
class RotarySigns:
    period: int
    shares: dict[int, float]  # Of the variance, for each period that was tried.

    def contradict(self, expected: int) -> bool:
        if expected == self.period or expected not in self.shares:
            return False
        return expected % self.period == 0 or self.shares[expected] < _FAR_LESS * self.shares[self.period]


def _log_norms(weights: Weights) -> Array:
    """A row for each sampled layer, with a value for each of wq's outputs."""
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


def read_rotary_signs(weights: Weights) -> RotarySigns | None:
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
    return RotarySigns(period, shares) if period in certain and is_whole else None


def _readings(weights: Weights, signs: RotarySigns) -> list[Remedy]:
    """The settings that fit. The period alone cannot tell neighbours from halves of a head twice the size."""
    family, readings = weights.family, []
    has_choice = "rope_layout" in family.specs() and weights.naming is EASYLM
    for neighbours in (True, False) if has_choice else (family.rotary_pairs_neighbours,):
        head_dim = signs.period * (1 if neighbours else 2)
        if head_dim % 2 == 0 and weights.sizes.kv_width % head_dim == 0:
            heads = {config_name(family, "num_attention_heads"): str(weights.sizes.query_width // head_dim)}
            layout = f"--rope-layout {'interleaved' if neighbours else 'half'} " if has_choice else ""
            readings.append(Remedy(heads, f"{layout}(heads of {head_dim})"))
    return readings


def describe_signs(weights: Weights, signs: RotarySigns) -> str:
    fitting = " or ".join(remedy.spelled({}) for remedy in _readings(weights, signs))
    return f"wq's output norms repeat every {signs.period}" + (f", which fits {fitting}" if fitting else "")


def refuse_contradiction(weights: Weights, model: Model, signs: RotarySigns | None) -> None:
    neighbours = model.rotary_pairs_neighbours or weights.naming.is_interleaved(model)
    expected = model.head_dim if neighbours else model.head_dim // 2
    if signs and signs.contradict(expected):
        raise SettingError(
            f"the weights contradict the settings: wq's output norms repeat every {signs.period}, where "
            f"{model.num_attention_heads} heads in the {'interleaved' if neighbours else 'half'} rotary "
            f"layout would make it {expected}",
            *_readings(weights, signs),
            hint="If the settings are right all the same, pass --no-weight-check",
        )
