"""Telling a weight diff from a whole model. Their names and shapes are the same, but not their norms."""

from __future__ import annotations

import numpy as np

from streamconv.engine.casts import to_float
from streamconv.errors import InputError
from streamconv.llama.tensors import FINAL_NORM
from streamconv.llama.weights import Weights
from streamconv.storage import Array, File

# A model's final norm starts at 1 and mostly grows. A diff's is within a few hundredths of 0.
_DIFF_NORM_LIMIT = 0.25
_NORM_SAMPLE = 65_536


def read_final_norm(file: File, weights: Weights) -> Array:
    matrix = weights.matrices[FINAL_NORM, None]
    bits = np.empty((1, min(matrix.columns, _NORM_SAMPLE)), matrix.dtype.bits)
    matrix.read_into(file, 0, 0, bits)
    return to_float(bits[0], matrix.dtype)


def _is_centred_on_zero(norm: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool(abs(norm.mean(dtype=np.float64)) < _DIFF_NORM_LIMIT)


def require_whole_model(source: File, final_norm: Array) -> None:
    if _is_centred_on_zero(final_norm):
        raise InputError(
            f"{source.name} seems to be a weight diff: its final norm is centred on 0, not near 1. "
            "Give the model that it was made from with --base CHECKPOINT. If it is a whole model, "
            "pass --no-diff-check"
        )


def require_diff(source: File, final_norm: Array) -> None:
    if not _is_centred_on_zero(final_norm):
        raise InputError(
            f"{source.name} seems to be a whole model, not a diff: its final norm is far from 0. "
            "SOURCE is the diff and --base the model. To add them anyway, pass --no-diff-check"
        )


def require_whole_base(base: File, final_norm: Array) -> None:
    if _is_centred_on_zero(final_norm):
        raise InputError(
            f"the base {base.name} seems to be a diff itself: its final norm is centred on 0. "
            "To add them anyway, pass --no-diff-check"
        )


def require_same_shapes(source: File, diff: Weights, base: File, weights: Weights) -> None:
    if weights.sizes != diff.sizes or not weights.matrices.keys() >= diff.matrices.keys():
        raise InputError(
            f"{base.name} is not the base of the diff {source.name}: their shapes differ "
            f"({weights.summary()} against {diff.summary()}). Give the model that the diff was made from"
        )
