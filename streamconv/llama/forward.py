"""LLaMA's forward pass in float32, on weights that arrive a band of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from streamconv.llama import tensors
from streamconv.llama.tensors import Sizes
from streamconv.storage import Array

_QUERIES_AT_ONCE = 64


class WeightReader(Protocol):
    def rows(self, name: str, rows: range) -> Array: ...

    def bands(self, name: str) -> Iterator[tuple[slice, Array]]: ...


def activation_bytes(sizes: Sizes, tokens: int) -> int:
    """The most that `final_states` holds at once, apart from the weights."""
    per_token = 3 * sizes.hidden + max(sizes.ffn, sizes.query + 2 * sizes.key) + 4 * _QUERIES_AT_ONCE + 1024
    return 4 * tokens * per_token


def final_states(
    weights: WeightReader, settings: Mapping[str, Any], sizes: Sizes, ids: Sequence[int]
) -> Array:
    """The state after the final norm, one row for each token."""

    def normed(state: Array, name: str) -> Array:
        mean_square = np.einsum("ij,ij->i", state, state)[:, None] / np.float32(sizes.hidden)
        result: Array = state / np.sqrt(mean_square + np.float32(settings["rms_norm_eps"]))
        result *= weights.rows(name, range(1))
        return result

    state = np.concatenate([weights.rows(tensors.EMBEDDING.hf_name(), range(id, id + 1)) for id in ids])
    angles = np.outer(np.arange(len(ids)), _frequencies(settings))
    rotation = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    for layer in range(sizes.layers):
        state += _attention(
            weights, sizes, layer, normed(state, tensors.ATTENTION_NORM.hf_name(layer)), rotation
        )
        state += _feed_forward(weights, sizes, layer, normed(state, tensors.FFN_NORM.hf_name(layer)))
    return normed(state, tensors.FINAL_NORM.hf_name())


def _project(weights: WeightReader, name: str, values: Array, width: int) -> Array:
    out = np.empty((len(values), width), np.float32)
    for part, band in weights.bands(name):
        out[:, part] = values @ band.T
    return out


def _frequencies(settings: Mapping[str, Any]) -> Array:
    head_dim, scaling = settings["head_dim"], settings["rope_scaling"]
    frequencies: Array = settings["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = scaling and scaling.get("rope_type", scaling.get("type"))
    if kind == "linear":
        frequencies /= scaling["factor"]
    elif kind == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched in full.
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (0, 1))
        frequencies *= kept + (1 - kept) / scaling["factor"]
    return frequencies  # Dynamic scaling starts only beyond the context length.


def _rotated(head: Array, rotation: tuple[Array, Array]) -> Array:
    (first, second), (cos, sin) = np.split(head, 2, axis=1), rotation
    return np.concatenate((first * cos - second * sin, second * cos + first * sin), axis=1)


def _attention(
    weights: WeightReader, sizes: Sizes, layer: int, values: Array, rotation: tuple[Array, Array]
) -> Array:
    tokens, head_dim = len(values), 2 * rotation[0].shape[1]
    query, key, value = (
        _project(weights, role.hf_name(layer), values, role.hf_shape(sizes)[0]).reshape(tokens, -1, head_dim)
        for role in (tensors.QUERY, tensors.KEY, tensors.VALUE)
    )
    for head in range(query.shape[1]):
        shared = head // (sizes.query // sizes.key)
        queries = _rotated(query[:, head], rotation) * np.float32(head_dim**-0.5)
        keys = _rotated(key[:, shared], rotation)
        for start in range(0, tokens, _QUERIES_AT_ONCE):
            end = min(start + _QUERIES_AT_ONCE, tokens)
            scores = queries[start:end] @ keys[:end].T
            scores[np.arange(start, end)[:, None] < np.arange(end)] = -np.inf
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            # Each head's result takes the place of its queries.
            query[start:end, head] = scores @ value[:end, shared] / scores.sum(axis=1, keepdims=True)
    return _project(weights, tensors.ATTENTION_OUT.hf_name(layer), query.reshape(tokens, -1), sizes.hidden)


def _feed_forward(weights: WeightReader, sizes: Sizes, layer: int, values: Array) -> Array:
    inner = _project(weights, tensors.UP.hf_name(layer), values, sizes.ffn)
    for part, band in weights.bands(tensors.GATE.hf_name(layer)):
        gate = values @ band.T
        inner[:, part] *= gate / (1 + np.exp(-gate))
    return _project(weights, tensors.DOWN.hf_name(layer), inner, sizes.hidden)
