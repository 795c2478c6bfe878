"""One forward pass for every family, in float32, on weights that arrive a band of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from streamconv.arrays import READ_MARGIN, Array, allocate
from streamconv.dtypes import to_float
from streamconv.families import family as f
from streamconv.families.family import Model, Role
from streamconv.model.weights import Place, Weights
from streamconv.sizes import MIB

_QUERIES_AT_ONCE = 64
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


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda values: values / (1 + np.exp(-values)),
    "relu": lambda values: np.maximum(values, 0),
    "gelu": lambda values: values / 2 * (1 + _erf(values / math.sqrt(2))),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def working_bytes(weights: Weights, tokens: int) -> int:
    """The most that a `ForwardPass` holds at once."""
    sizes = weights.sizes
    widest = max(sizes.ffn, sizes.query_width + 2 * sizes.kv_width)
    per_token = 3 * sizes.hidden + widest + 4 * _QUERIES_AT_ONCE + 1024 + 8 * _BAND_ROWS
    # A matrix that PyTorch stored transposed gives all its outputs at once.
    per_token += 8 * max(
        (weight.shape[0] for weight in weights.stored.values() if weight.transposed), default=0
    )
    itemsize = max(weight.view.dtype.itemsize for weight in weights.stored.values())
    return 4 * tokens * per_token + (2 * itemsize + 8) * _band_values(weights) + _MATRIX_LIBRARY_BYTES


def _band_values(weights: Weights) -> int:
    return max(_BAND_VALUES, *(2 * weight.view.columns for weight in weights.stored.values()))


class ForwardPass:
    def __init__(self, weights: Weights, model: Model, advance: Callable[[int], None]) -> None:
        """`advance` is told of the bytes of each matrix as they are used."""
        self._weights, self._model, self._options = weights.stored, model, model.computation()
        self._advance = advance
        self._band_values = _band_values(weights)
        itemsize = max(weight.view.dtype.itemsize for weight in weights.stored.values())
        self._buffer = allocate(self._band_values * itemsize + READ_MARGIN)

    def final_states(self, ids: Sequence[int]) -> Array:
        """The state after the final norm, one row for each token."""
        options = self._options
        state = self._embed(ids)
        state *= np.float32(options.embedding_scale)
        angles = np.outer(np.arange(len(ids)), self._frequencies())
        rotation = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        for layer in range(self._model.num_hidden_layers):
            normed = self._normed(state, f.ATTENTION_NORM, layer)
            state += self._attention(normed, layer, rotation)
            if not options.parallel_block:
                normed = self._normed(state, f.FFN_NORM, layer)
            state += self._feed_forward(normed, layer)
        return self._normed(state, f.FINAL_NORM, None)

    def _stored_bands(self, place: Place) -> Iterator[tuple[slice, Array]]:
        view = self._weights[place].view
        room = self._band_values * view.dtype.itemsize + READ_MARGIN
        for first, strip in view.strips(self._buffer[:room]):
            for start in range(0, len(strip), _BAND_ROWS):
                band = to_float(np.ascontiguousarray(strip[start : start + _BAND_ROWS]), view.dtype)
                yield slice(first + start, first + start + len(band)), np.require(band, np.float32, "A")
            self._advance(strip.nbytes)

    def outputs(self, values: Array, role: Role, layer: int | None) -> Iterator[tuple[slice, Array]]:
        """A linear layer's results, a band of outputs at a time."""
        weight, bias = self._weights[role, layer], self._vector(role + f.BIAS, layer)
        if not weight.transposed:
            for part, band in self._stored_bands((role, layer)):
                yield part, values @ band.T if bias is None else values @ band.T + bias[part]
            return
        total = np.zeros((len(values), weight.shape[0]), np.float32)
        for part, band in self._stored_bands((role, layer)):
            total += values[:, part] @ band
        yield slice(0, weight.shape[0]), total if bias is None else total + bias

    def _project(self, values: Array, role: Role, layer: int) -> Array:
        out = np.empty((len(values), self._weights[role, layer].shape[0]), np.float32)
        for part, result in self.outputs(values, role, layer):
            out[:, part] = result
        return out

    def _vector(self, role: Role, layer: int | None) -> Array | None:
        weight = self._weights.get((role, layer))
        return to_float(weight.view.read(), weight.view.dtype).astype(np.float32).ravel() if weight else None

    def _embed(self, ids: Sequence[int]) -> Array:
        weight = self._weights[f.EMBEDDING, None]
        if weight.transposed:
            return np.concatenate(
                [band[:, ids].T for _, band in self._stored_bands((f.EMBEDDING, None))], axis=1
            )
        rows = {id: weight.view.part(range(id, id + 1)).read() for id in set(ids)}
        return to_float(np.concatenate([rows[id] for id in ids]), weight.view.dtype).astype(
            np.float32, copy=False
        )

    def _normed(self, state: Array, role: Role, layer: int | None) -> Array:
        options = self._options
        result: Array = (
            state - state.mean(axis=1, keepdims=True) if options.norm_subtracts_mean else state.copy()
        )
        mean_square = np.einsum("ij,ij->i", result, result)[:, None] / np.float32(state.shape[1])
        result /= np.sqrt(mean_square + np.float32(options.eps))
        scale, bias = self._vector(role, layer), self._vector(role + f.BIAS, layer)
        if scale is not None:
            result *= scale + np.float32(options.norm_offset)
        if bias is not None:
            result += bias
        return result

    def _frequencies(self) -> Array:
        width, scaling = self._options.rotary_width or self._model.head_dim, self._options.rope_scaling or {}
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
        neighbours = self._model.rotary_pairs_neighbours
        first, second = (turning[:, ::2], turning[:, 1::2]) if neighbours else np.split(turning, 2, axis=1)
        return np.concatenate((first * cos - second * sin, second * cos + first * sin, rest), axis=1)

    def _attention(self, values: Array, layer: int, rotation: tuple[Array, Array]) -> Array:
        tokens, head_dim, options = len(values), self._model.head_dim, self._options
        query, key, value = (
            self._project(values, role, layer).reshape(tokens, -1, head_dim)
            for role in (f.QUERY, f.KEY, f.VALUE)
        )
        for part in (query, key, value) if options.clip_qkv else ():
            np.clip(part, -float(options.clip_qkv or 0), options.clip_qkv, out=part)
        for head in range(query.shape[1]):
            shared = head // (query.shape[1] // key.shape[1])
            queries = self._rotated(query[:, head], rotation) * np.float32(head_dim**-0.5)
            keys = self._rotated(key[:, shared], rotation)
            for start in range(0, tokens, _QUERIES_AT_ONCE):
                end = min(start + _QUERIES_AT_ONCE, tokens)
                scores = queries[start:end] @ keys[:end].T
                here, there = np.arange(start, end)[:, None], np.arange(end)
                scores[(there > here) | (there <= here - (options.window or tokens))] = -np.inf
                scores = np.exp(scores - scores.max(axis=1, keepdims=True))
                # Each head's result takes the place of its queries.
                query[start:end, head] = scores @ value[:end, shared] / scores.sum(axis=1, keepdims=True)
        return self._project(query.reshape(tokens, -1), f.ATTENTION_OUT, layer)

    def _feed_forward(self, values: Array, layer: int) -> Array:
        activate, is_gated = _ACTIVATIONS[self._options.activation], (f.GATE, layer) in self._weights
        inner = np.empty((len(values), self._model.intermediate_size), np.float32)
        for part, result in self.outputs(values, f.GATE if is_gated else f.UP, layer):
            inner[:, part] = activate(result)
        for part, result in self.outputs(values, f.UP, layer) if is_gated else ():
            inner[:, part] *= result
        return self._project(inner, f.DOWN, layer)
