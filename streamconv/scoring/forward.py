"""One forward pass for every family, in float32.

Weights arrive a band of rows at a time, and each layer takes a window a block of tokens at a time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from streamconv.basics.arrays import READ_MARGIN, Array, allocate, split
from streamconv.basics.dtypes import to_float
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress, progress_counter
from streamconv.basics.sizes import MIB
from streamconv.families.family import Model, Rotary
from streamconv.families.matching import Place, Weights
from streamconv.families.rules import (
    ATTENTION_NORM,
    ATTENTION_OUT,
    BIAS,
    DOWN,
    EMBEDDING,
    FFN_NORM,
    FINAL_NORM,
    GATE,
    KEY,
    QUERY,
    SCORE_HEAD,
    UP,
    VALUE,
    Role,
)
from streamconv.scoring.activations import Activations, Table, zeros
from streamconv.scoring.windows import Windows

_KEYS_AT_ONCE = 256
_BAND_VALUES, _BAND_ROWS = 2**19, 512
_MATRIX_LIBRARY_BYTES = 6 * MIB


def _erf(values: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, which is right to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(values))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    result: Array = np.copysign(1 - series * np.exp(-values * values), values)
    return result


def _tanh_gelu(values: Array) -> Array:
    result: Array = values / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (values + 0.044715 * values**3)))
    return result


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda values: values / (1 + np.exp(-values)),
    "relu": lambda values: np.maximum(values, 0),
    "gelu": lambda values: values / 2 * (1 + _erf(values / math.sqrt(2))),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def _attend(queries: Array, block: range, keys_and_values: Table, window: int) -> Array:
    """The softmax's sums grow a run of keys at a time, and are rescaled whenever a higher score turns up."""
    here = np.array(block)[:, None]
    top = np.full(here.shape, np.finfo(np.float32).min, np.float32)
    total, mixed = np.zeros_like(top), np.zeros_like(queries)
    for run in split(block.stop, _KEYS_AT_ONCE):
        if run.stop <= block.start - window:
            continue
        keys, values = np.split(keys_and_values.read(run), 2, axis=1)
        scores, there = queries @ keys.T, np.array(run)
        scores[(there > here) | (there <= here - window)] = -np.inf
        higher = np.maximum(top, scores.max(axis=1, keepdims=True))
        shares, rescale, top = np.exp(scores - higher), np.exp(top - higher), higher
        total = total * rescale + shares.sum(axis=1, keepdims=True)
        mixed = mixed * rescale + shares @ values
    result: Array = mixed / total
    return result


def _bytes_per_token(weights: Weights) -> int:
    sizes = weights.sizes
    widest = max(sizes.ffn, sizes.query_width + 2 * sizes.kv_width)
    values = 3 * sizes.hidden + widest + 4 * _KEYS_AT_ONCE + 1024 + 8 * _BAND_ROWS
    # A matrix that PyTorch stored transposed gives all its outputs at once.
    values += 8 * max((weight.shape[0] for weight in weights.stored.values() if weight.transposed), default=0)
    return 4 * values


def _bytes_read_per_block(weights: Weights, other_heads: set[Role]) -> int:
    """Of the matrices that are read whole."""
    return sum(
        weight.view.size
        for (role, _), weight in weights.stored.items()
        if role not in other_heads
        and (weight.transposed if role == EMBEDDING else weight.shape[0] > 1 or role == SCORE_HEAD)
    )


class ForwardPass:
    def __init__(
        self,
        weights: Weights,
        model: Model,
        windows: Windows,
        budget: Budget,
        other_bytes: int,
        on_progress: OnProgress | None,
    ) -> None:
        """`other_bytes` of the budget are left to the caller."""
        self._weights, self._model, self._options = weights.stored, model, model.computation()
        self._windows, spans = windows, windows.spans
        views = [weight.view for weight in weights.stored.values()]
        self._band_values = max(_BAND_VALUES, *(2 * view.columns for view in views))
        itemsize = max(view.dtype.itemsize for view in views)
        self._buffer = allocate(self._band_values * itemsize + READ_MARGIN)
        fixed = (2 * itemsize + 8) * self._band_values + _MATRIX_LIBRARY_BYTES + other_bytes
        # Each head's keys lie beside its values.
        widths = [weights.sizes.hidden, *[2 * model.head_dim] * (weights.sizes.kv_width // model.head_dim)]
        self._activations = Activations(len(spans[0]), widths, _bytes_per_token(weights), fixed, budget)
        self._states, *self._keys_and_values = self._activations.tables
        blocks = sum(len(self._blocks(len(span))) for span in spans)
        other_heads = set(model.heads().values()) - {model.head}
        self._advance = progress_counter(on_progress, blocks * _bytes_read_per_block(weights, other_heads))

    def close(self) -> None:
        self._activations.close()

    def logits(self) -> Iterator[tuple[slice, slice, Array]]:
        """The head's results in order, a tile at a time, each with its places in the text and its outputs."""
        for start, ids in self._windows:
            blocks = self._blocks(len(ids))
            for block in blocks:
                self._states.write(block, self._embed(ids[block.start : block.stop]))
            for layer in range(self._model.num_hidden_layers):
                for block in blocks:
                    self._run_layer(layer, block)
            for block in blocks:
                yield from self._run_head(block, start)

    def _blocks(self, tokens: int) -> list[range]:
        return split(tokens, self._activations.block_tokens)

    def _run_layer(self, layer: int, block: range) -> None:
        state = self._states.read(block)
        normed = self._normed(state, ATTENTION_NORM, layer)
        state += self._attention(normed, layer, block)
        if not self._options.parallel_block:
            normed = self._normed(state, FFN_NORM, layer)
        state += self._feed_forward(normed, layer)
        self._states.write(block, state)

    def _run_head(self, block: range, start: int) -> Iterator[tuple[slice, slice, Array]]:
        normed = self._normed(self._states.read(block), FINAL_NORM, None)
        for part, logits in self._outputs(normed, self._model.head, None):
            yield slice(start + block.start, start + block.stop), part, logits

    def _stored_bands(self, place: Place) -> Iterator[tuple[slice, Array]]:
        view = self._weights[place].view
        room = self._band_values * view.dtype.itemsize + READ_MARGIN
        for first, strip in view.strips(self._buffer[:room]):
            for start in range(0, len(strip), _BAND_ROWS):
                band = to_float(np.ascontiguousarray(strip[start : start + _BAND_ROWS]), view.dtype)
                yield slice(first + start, first + start + len(band)), np.require(band, np.float32, "A")
            self._advance(strip.nbytes)

    def _outputs(self, values: Array, role: Role, layer: int | None) -> Iterator[tuple[slice, Array]]:
        """A linear layer's results, a band of outputs at a time."""
        weight, bias = self._weights[role, layer], self._vector(role + BIAS, layer)
        if not weight.transposed:
            for part, band in self._stored_bands((role, layer)):
                yield part, values @ band.T if bias is None else values @ band.T + bias[part]
            return
        total = zeros(len(values), weight.shape[0])
        for part, band in self._stored_bands((role, layer)):
            total += values[:, part] @ band
        yield slice(0, weight.shape[0]), total if bias is None else total + bias

    def _project(self, values: Array, role: Role, layer: int) -> Array:
        out = zeros(len(values), self._weights[role, layer].shape[0])
        for part, result in self._outputs(values, role, layer):
            out[:, part] = result
        return out

    def _vector(self, role: Role, layer: int | None) -> Array | None:
        if (role, layer) not in self._weights:
            return None
        view = self._weights[role, layer].view
        return to_float(view.read(), view.dtype).astype(np.float32).ravel()

    def _embed(self, ids: Sequence[int]) -> Array:
        weight = self._weights[EMBEDDING, None]
        state = zeros(len(ids), weight.shape[1])
        if weight.transposed:
            for part, band in self._stored_bands((EMBEDDING, None)):
                state[:, part] = band[:, ids].T
        else:
            rows_of_id = defaultdict(list)
            for row, id in enumerate(ids):
                rows_of_id[id].append(row)
            for id, rows in rows_of_id.items():
                state[rows] = to_float(weight.view.part(range(id, id + 1)).read(), weight.view.dtype)
        state *= np.float32(self._options.embedding_scale)
        return state

    def _normed(self, state: Array, role: Role, layer: int | None) -> Array:
        options, result = self._options, zeros(*state.shape)
        np.subtract(
            state, state.mean(axis=1, keepdims=True) if options.norm_subtracts_mean else 0, out=result
        )
        mean_square = np.einsum("ij,ij->i", result, result)[:, None] / np.float32(state.shape[1])
        result /= np.sqrt(mean_square + np.float32(options.eps))
        scale, bias = self._vector(role, layer), self._vector(role + BIAS, layer)
        if scale is not None:
            result *= scale + np.float32(options.norm_offset)
        if bias is not None:
            result += bias
        return result

    def _frequencies(self) -> Array:
        width, scaling = self._options.rotary_width or self._model.head_dim, self._options.rope_scaling or {}
        assert self._options.theta is not None
        frequencies: Array = self._options.theta ** (-np.arange(0, width, 2) / width)
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind == "linear":
            frequencies /= scaling["factor"]
        elif kind == "llama3":
            # Waves that turn often within the original context are kept, slow ones are stretched in full.
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            kept = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (0, 1))
            frequencies *= kept + (1 - kept) / scaling["factor"]
        return frequencies  # Dynamic scaling starts only beyond the context length.

    def _rotated(self, head: Array, rotation: tuple[Array, Array]) -> Array:
        """Queries and keys come out in the same order, which is all that their product needs."""
        cos, sin = rotation
        turning, rest = np.split(head, [2 * cos.shape[1]], axis=1)
        neighbours = self._model.anatomy.rotary is Rotary.NEIGHBOURS
        first, second = (turning[:, ::2], turning[:, 1::2]) if neighbours else np.split(turning, 2, axis=1)
        return np.concatenate((first * cos - second * sin, second * cos + first * sin, rest), axis=1)

    def _attention(self, values: Array, layer: int, block: range) -> Array:
        head_dim, options = self._model.head_dim, self._options
        query, key, value = (
            self._project(values, role, layer).reshape(len(block), -1, head_dim)
            for role in (QUERY, KEY, VALUE)
        )
        for part in (query, key, value) if options.clip_qkv else ():
            np.clip(part, -float(options.clip_qkv or 0), options.clip_qkv, out=part)
        angles = np.outer(block, self._frequencies())
        rotation = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        for head, table in enumerate(self._keys_and_values):
            table.write(block, np.hstack((self._rotated(key[:, head], rotation), value[:, head])))
        for head in range(query.shape[1]):
            queries = self._rotated(query[:, head], rotation) * np.float32(head_dim**-0.5)
            table = self._keys_and_values[head // (query.shape[1] // key.shape[1])]
            # Each head's result takes the place of its queries.
            query[:, head] = _attend(queries, block, table, options.window or block.stop)
        return self._project(query.reshape(len(block), -1), ATTENTION_OUT, layer)

    def _feed_forward(self, values: Array, layer: int) -> Array:
        activate, is_gated = ACTIVATIONS[self._options.activation], (GATE, layer) in self._weights
        inner = zeros(len(values), self._model.intermediate_size)
        for part, result in self._outputs(values, GATE if is_gated else UP, layer):
            inner[:, part] = activate(result)
        for part, result in self._outputs(values, UP, layer) if is_gated else ():
            inner[:, part] *= result
        return self._project(inner, DOWN, layer)
