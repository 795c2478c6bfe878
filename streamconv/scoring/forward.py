"""One forward pass for every family, in float32.

Weights arrive a band of rows at a time, and each layer takes a window a block of tokens at a time. There is
a lane for each core, which multiplies a band by the block, or attends for one head.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from operator import iadd, imul

import numpy as np

from streamconv.basics.arrays import READ_MARGIN, Array, allocate, split, split_evenly
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress, progress_counter
from streamconv.basics.sizes import MIB
from streamconv.basics.system import allowed_cores
from streamconv.basics.workers import Workers
from streamconv.engine.damage import storages_behind
from streamconv.families import rules
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.families.rules import BIAS, Role
from streamconv.formats.views import View
from streamconv.scoring.attention import KEYS_AT_ONCE, Attention
from streamconv.scoring.bands import (
    LANE_BYTES_PER_VALUE,
    LEAST_BAND_VALUES,
    MOST_BAND_VALUES,
    MOST_ROWS,
    Band,
    Bands,
    Scratch,
)
from streamconv.scoring.tables import make_tables
from streamconv.scoring.windows import Windows

Tile = tuple[slice, slice, Array]  # Some of the head's results, with their places in the text and outputs.
Merge = Callable[[Array, Array], object]  # Changes a part of an array by the results for that part.

_LEAST_BLOCK = 16  # Every block reads all the weights.
_ACTIVATED_AT_ONCE = 2**16  # So many values stay in the processor's cache.
_LANE_OVERHEAD = 3 * MIB  # The matrix library's buffers, and the arrays of one tile of scores or activations.
_PACKED_VALUES = 512  # The matrix library copies up to so many of each token's values at a time.
# Further lanes may take the first share of the spare memory, and longer blocks the second share of the rest.
# What is then left makes the bands larger.
_SHARE_OF_LANES, _SHARE_OF_BLOCK = 0.6, 0.85
_ATTENTION_INPUTS = (rules.QUERY, rules.KEY, rules.VALUE)
# In the order in which a layer uses them.
_LAYER_ROLES = (
    *(rules.ATTENTION_NORM, *_ATTENTION_INPUTS, rules.ATTENTION_OUT),
    *(rules.FFN_NORM, rules.GATE, rules.UP, rules.DOWN),
)


def _erf(values: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, which is right to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(values))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    result: Array = np.copysign(1 - series * np.exp(-values * values), values)
    return result


def _tanh_gelu(values: Array) -> Array:
    result: Array = values / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values**2)))
    return result


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda values: values / (1 + np.exp(-values)),
    "relu": lambda values: np.maximum(values, 0),
    "gelu": lambda values: values / 2 * (1 + _erf(values / math.sqrt(2))),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


class ForwardPass(ExitStack):
    """Leaving the `with` block stops its threads."""

    def __init__(self, weights: Weights, model: Model, windows: Windows) -> None:
        super().__init__()
        self._weights, self._sizes, self._windows = weights.stored, weights.sizes, windows
        self._model, self._options = model, model.computation()

    def logits(self, budget: Budget, other_bytes: int, on_progress: OnProgress | None) -> Iterator[Tile]:
        """In order. Each tile lasts until the next. `other_bytes` of the budget are left to the caller."""
        lanes, band_values = self._share_out(budget, other_bytes)
        advance = progress_counter(on_progress, sum(view.size for view in self._reading_order()))
        workers = self.enter_context(Workers())
        self._bands = Bands(workers, lanes, band_values, self._block_tokens, self._reading_order(), advance)
        for start, ids in self._windows:
            blocks = split_evenly(len(ids), self._block_tokens)
            for block in blocks:
                self._embed(block, np.array(ids[block.start : block.stop]))
            for layer in range(self._model.num_hidden_layers):
                for block in blocks:
                    self._run_layer(layer, block)
            for block in blocks:
                normed = self._normed(self._states.read(block, self._state_buffer), rules.FINAL_NORM, None)
                for part, logits in self._outputs(normed, self._model.head, None):
                    yield slice(start + block.start, start + block.stop), part, logits
        for weight in self._weights.values():
            for storage in storages_behind(weight.view):
                storage.check_rest()

    def _reading_order(self) -> Iterator[View]:
        """What `logits` will ask of `Bands`. A bias comes before its weight."""
        stages: list[tuple[Sequence[Role], int | None]] = [
            ([rules.EMBEDDING] if self._weights[rules.EMBEDDING, None].transposed else [], None),
            *((_LAYER_ROLES, layer) for layer in range(self._model.num_hidden_layers)),
            ([rules.FINAL_NORM, self._model.head], None),
        ]
        for span in self._windows.spans:
            for roles, layer in stages:
                places = [(each, layer) for role in roles for each in (role + BIAS, role)]
                views = [self._weights[place].view for place in places if place in self._weights]
                yield from views * len(split_evenly(len(span), self._block_tokens))

    def _share_out(self, budget: Budget, other_bytes: int) -> tuple[int, int]:
        """Allocates the tables and a block's arrays. Returns how many lanes, and values in a band."""
        sizes, head_dim, tokens = self._sizes, self._model.head_dim, len(self._windows.spans[0])
        weights, widest = self._weights.values(), max(sizes.ffn, sizes.query_width + 2 * sizes.kv_width)
        # A reader's strip has two bytes for each value of a band, and must hold two rows.
        least_band = max(LEAST_BAND_VALUES, *(weight.view.row_bytes for weight in weights))
        overhead = _LANE_OVERHEAD + max(weight.view.file.read_memory for weight in weights)
        least_lane = overhead + LANE_BYTES_PER_VALUE * least_band
        # A matrix that PyTorch stored transposed gives all its outputs at once.
        all_at_once = max((weight.shape[0] for weight in weights if weight.transposed), default=0)
        per_token = 4 * (2 * sizes.hidden + widest + 2 * all_at_once + 4 * head_dim)
        per_token_in_lane = 4 * (_PACKED_VALUES + 6 * head_dim)
        least = other_bytes + least_lane + min(tokens, _LEAST_BLOCK) * (per_token + per_token_in_lane)

        widths = [sizes.hidden, *[2 * head_dim] * (sizes.kv_width // head_dim)]
        (self._states, *self._keys_and_values), spare = make_tables(tokens, widths, budget, least, self)
        lanes = min(allowed_cores(), 1 + int((spare - least) * _SHARE_OF_LANES) // least_lane)
        spare -= other_bytes + lanes * least_lane
        per_token += lanes * per_token_in_lane
        fitting = min(int(spare * _SHARE_OF_BLOCK) // per_token, MOST_ROWS)
        self._block_tokens = block = len(split_evenly(tokens, max(fitting, 1))[0])
        band_values = least_band + (spare - block * per_token) // lanes // LANE_BYTES_PER_VALUE

        self._scratch = Scratch(8 * head_dim * max(block, KEYS_AT_ONCE))
        self._state_buffer, self._normed_buffer, self._wide_buffer = (
            allocate(4 * block * width + READ_MARGIN) for width in (sizes.hidden, sizes.hidden, widest)
        )
        return lanes, max(min(band_values, MOST_BAND_VALUES), least_band)

    def _embed(self, block: range, ids: Array) -> None:
        weight, state = self._weights[rules.EMBEDDING, None], self._states.read(block, self._state_buffer)

        def read_row(id: int) -> None:
            state[ids == id] = weight.values(range(id, id + 1))

        if weight.transposed:
            for band in self._bands.map(weight.view, lambda band: band):
                state[:, band.rows] = band.values[:, ids].T
        else:
            list(self._bands.readers.map(read_row, set(ids.tolist())))
        state *= np.float32(self._options.embedding_scale)
        self._states.write(block, state)

    def _run_layer(self, layer: int, block: range) -> None:
        state = self._states.read(block, self._state_buffer)
        normed = self._normed(state, rules.ATTENTION_NORM, layer)
        self._project(self._attention(normed, layer, block), rules.ATTENTION_OUT, layer, state, iadd)
        if not self._options.parallel_block:
            normed = self._normed(state, rules.FFN_NORM, layer)
        inner = np.ndarray((len(block), self._sizes.ffn), np.float32, self._wide_buffer)
        if (rules.GATE, layer) in self._weights:
            self._project(normed, rules.GATE, layer, inner, self._activate)
            self._project(normed, rules.UP, layer, inner, imul)
        else:
            self._project(normed, rules.UP, layer, inner, self._activate)
        self._project(inner, rules.DOWN, layer, state, iadd)
        self._states.write(block, state)

    def _activate(self, place: Array, results: Array) -> None:
        for rows in split(len(place), max(_ACTIVATED_AT_ONCE // place.shape[1], 1)):
            part = slice(rows.start, rows.stop)
            place[part] = ACTIVATIONS[self._options.activation](results[part])

    def _attention(self, normed: Array, layer: int, block: range) -> Array:
        sizes, head_dim, clip = self._sizes, self._model.head_dim, self._options.clip_qkv
        wide = np.ndarray((len(block), sizes.query_width + 2 * sizes.kv_width), np.float32, self._wide_buffer)
        parts = np.hsplit(wide, [sizes.query_width, sizes.query_width + sizes.kv_width])
        for role, part in zip(_ATTENTION_INPUTS, parts, strict=True):
            self._project(normed, role, layer, part, np.copyto)
        if clip:
            np.clip(wide, -clip, clip, out=wide)
        queries, keys, values = (np.hsplit(part, part.shape[1] // head_dim) for part in parts)
        attention, tables = Attention(self._model, block, self._scratch), self._keys_and_values
        self._bands.on_lanes(attention.remember, keys, values, tables)
        table_of_each_query = (table for table in tables for _ in range(len(queries) // len(keys)))
        self._bands.on_lanes(attention.attend, queries, table_of_each_query)
        return parts[0]

    def _project(self, inputs: Array, role: Role, layer: int, out: Array, merge: Merge) -> None:
        for _ in self._outputs(inputs, role, layer, lambda part, results: merge(out[:, part], results)):
            pass

    def _outputs(
        self, inputs: Array, role: Role, layer: int | None, on_lane: Callable[..., object] = lambda *_: None
    ) -> Iterator[tuple[slice, Array]]:
        """A linear layer's results, a band of outputs at a time. Each is first given to `on_lane`."""
        weight, bias = self._weights[role, layer], self._vector(role + BIAS, layer)

        def finished(part: slice, results: Array) -> tuple[slice, Array]:
            if bias is not None:
                results += bias[part]
            on_lane(part, results)
            return part, results

        def multiply(band: Band) -> tuple[slice, Array]:
            results = np.ndarray((len(inputs), len(band.values)), np.float32, band.results)
            return finished(band.rows, np.matmul(inputs, band.values.T, out=results))

        if not weight.transposed:
            yield from self._bands.map(weight.view, multiply)
            return
        total = np.zeros((len(inputs), weight.shape[0]), np.float32)
        for band in self._bands.map(weight.view, lambda band: band):
            total += inputs[:, band.rows] @ band.values
        yield finished(slice(0, weight.shape[0]), total)

    def _vector(self, role: Role, layer: int | None) -> Array | None:
        if (role, layer) not in self._weights:
            return None
        view = self._weights[role, layer].view
        return np.concatenate([*self._bands.map(view, lambda band: band.values.flatten())])

    def _normed(self, state: Array, role: Role, layer: int | None) -> Array:
        options, result = self._options, np.ndarray(state.shape, np.float32, self._normed_buffer)
        if options.norm_subtracts_mean:
            state = np.subtract(state, state.mean(axis=1, keepdims=True), out=result)
        mean_square = np.einsum("ij,ij->i", state, state)[:, None] / np.float32(state.shape[1])
        np.divide(state, np.sqrt(mean_square + np.float32(options.eps)), out=result)
        bias, scale = self._vector(role + BIAS, layer), self._vector(role, layer)
        if scale is not None:
            result *= scale + np.float32(options.norm_offset)
        if bias is not None:
            result += bias
        return result
