"""Causal attention with a rotary embedding, one head at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamconv.basics.arrays import Array, split
from streamconv.basics.errors import InputError
from streamconv.families.family import Model, Rotary
from streamconv.scoring.bands import Scratch
from streamconv.scoring.tables import Table

# The scores of this many queries and keys stay in the processor's cache.
_QUERIES_AT_ONCE, KEYS_AT_ONCE = 128, 512


def _kind_of(scaling: Mapping[str, Any]) -> object:
    return scaling.get("rope_type", scaling.get("type"))


def refuse_unknown_scaling(model: Model) -> None:
    if (kind := _kind_of(model.computation().rope_scaling or {})) not in (
        None,
        "linear",
        "dynamic",
        "llama3",
    ):
        raise InputError(
            f"`score` lacks the rope scaling {kind}, which this model has. Converting is not affected"
        )


def _frequencies(model: Model) -> Array:
    options = model.computation()
    width, scaling = options.rotary_width or model.head_dim, options.rope_scaling or {}
    frequencies: Array = options.theta ** (-np.arange(0, width, 2) / width)
    kind = _kind_of(scaling)
    if kind == "linear":
        frequencies /= scaling["factor"]
    elif kind == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched in full.
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (0, 1))
        frequencies *= kept + (1 - kept) / scaling["factor"]
    return frequencies  # Dynamic scaling starts only beyond the context length.


class Attention:
    """For one block of tokens. In a table, each token's key lies beside its value."""

    def __init__(self, model: Model, block: range, scratch: Scratch) -> None:
        self._block, self._scratch, self._window = block, scratch, model.computation().window or block.stop
        self._pairs_are_neighbours = model.anatomy.rotary is Rotary.NEIGHBOURS
        angles = np.outer(block, _frequencies(model))
        self._cos, self._sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def remember(self, keys: Array, values: Array, table: Table) -> None:
        rows = table.read(self._block, self._scratch.bytes)
        np.concatenate((self._rotated(keys), values), axis=1, out=rows)
        table.write(self._block, rows)

    def attend(self, head: Array, table: Table) -> None:
        """Replaces a head's queries with its results.

        The softmax's sums grow a run of keys at a time, and are rescaled whenever a higher score turns up.
        """
        block, window, queries = self._block, self._window, self._rotated(head)
        queries *= np.float32(head.shape[1] ** -0.5)
        top = np.full((len(block), 1), np.finfo(np.float32).min, np.float32)
        total, mixed = np.zeros_like(top), np.zeros_like(queries)
        for start in range(max(block.start - window + 1, 0), block.stop, KEYS_AT_ONCE):
            run = range(start, min(start + KEYS_AT_ONCE, block.stop))
            keys, values = np.hsplit(table.read(run, self._scratch.bytes), 2)
            for tile in split(len(block), _QUERIES_AT_ONCE):
                rows = slice(tile.start, tile.stop)
                here = block[rows]
                # Keys that no query of the tile can see are not multiplied at all.
                there = range(max(run.start, here.start - window + 1), min(run.stop, here.stop))
                if not there:
                    continue
                seen = slice(there.start - run.start, there.stop - run.start)
                scores = queries[rows] @ keys[seen].T
                self._mask(scores, here, there)
                higher = np.maximum(top[rows], scores.max(axis=1, keepdims=True))
                scores -= higher
                shares, rescale = np.exp(scores, out=scores), np.exp(top[rows] - higher)
                top[rows] = higher
                total[rows] = total[rows] * rescale + shares.sum(axis=1, keepdims=True)
                mixed[rows] = mixed[rows] * rescale + shares @ values[seen]
        np.divide(mixed, total, out=head)

    def _mask(self, scores: Array, here: range, there: range) -> None:
        """A query at one of the places `here` sees its own key, and those before it within the window."""
        if there[-1] > here[0]:
            np.copyto(scores, -np.inf, where=~np.tri(len(here), len(there), here[0] - there[0], bool))
        if there[0] <= here[-1] - self._window:
            too_old = np.tri(len(here), len(there), here[0] - there[0] - self._window, bool)
            np.copyto(scores, -np.inf, where=too_old)

    def _rotated(self, head: Array) -> Array:
        """Queries and keys come out in the same order, which is all that their product needs."""
        cos, sin = self._cos, self._sin
        turning, rest = np.hsplit(head, [2 * cos.shape[1]])
        first, second = (
            (turning[:, ::2], turning[:, 1::2]) if self._pairs_are_neighbours else np.hsplit(turning, 2)
        )
        return np.concatenate((first * cos - second * sin, second * cos + first * sin, rest), axis=1)
