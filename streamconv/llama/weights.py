"""Match a checkpoint's arrays to the table of weights, checking every name and shape."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from streamconv.errors import InputError, some_of
from streamconv.formats.checkpoint import StoredArray
from streamconv.formats.dtypes import BY_LABEL
from streamconv.formats.matrix import Matrix
from streamconv.llama import tensors
from streamconv.llama.families import refuse_foreign_names
from streamconv.llama.tensors import Role, Sizes

MAX_LAYERS = 2000  # A 405B model has 126.

_STACK = "scan_decoder"
_LAYER_NUMBER = re.compile(r"transformer/h/(0|[1-9][0-9]{0,8})/")

Slot = tuple[Role, int | None]  # A role and its layer.


@dataclass(frozen=True)
class Weights:
    sizes: Sizes
    matrices: dict[Slot, Matrix]
    stack_axis: int | None

    def has(self, role: Role) -> bool:
        return (role, None) in self.matrices

    def summary(self) -> str:
        heads = [head.easylm for head in tensors.HEADS.values() if self.has(head)]
        return ", ".join([*(f"{name} {size}" for name, size in vars(self.sizes).items()), *heads])


def match_weights(arrays: Mapping[str, StoredArray], file_name: str, stated_axis: object = None) -> Weights:
    """`stated_axis` is the metadata's `param_scan_axis`, needed only if the shapes fit either."""
    refuse_foreign_names(arrays)
    stacked = any(name.startswith(f"transformer/h/{_STACK}/") for name in arrays)
    layers = 1 + max((int(match[1]) for match in map(_LAYER_NUMBER.match, arrays) if match), default=0)
    _check_layer_count(layers, file_name)
    outer = [tensors.EMBEDDING, tensors.FINAL_NORM]
    outer += [head for head in tensors.HEADS.values() if head.easylm in arrays]
    layer_keys: list[int | str] = [_STACK] if stacked else list(range(layers))
    roles = {role.easylm: role for role in outer}
    roles |= {role.easylm_name(key): role for key in layer_keys for role in tensors.LAYER_ROLES}
    _check_names(arrays, roles, file_name)
    _check_kinds(arrays, roles, stacked, file_name)

    def shape_of(role: Role) -> tuple[int, ...]:
        return arrays[role.easylm_name(layer_keys[0])].shape

    vocab, hidden = arrays[tensors.EMBEDDING.easylm].shape
    ffn = shape_of(tensors.GATE)[-1]
    axis = None
    if stacked:
        axis = _stack_axis(shape_of(tensors.GATE), shape_of(tensors.DOWN), hidden, stated_axis, file_name)
        layers = shape_of(tensors.GATE)[axis]
        _check_layer_count(layers, file_name)
    sizes = Sizes(vocab, hidden, ffn, layers, shape_of(tensors.QUERY)[-1], shape_of(tensors.KEY)[-1])
    for name, role in roles.items():
        expected = list(role.shape(sizes))
        if axis is not None and role in tensors.LAYER_ROLES:
            expected.insert(axis, layers)
        if list(arrays[name].shape) != expected:
            raise InputError(
                f"{file_name}: {name} has shape {list(arrays[name].shape)}, "
                f"where the other weights call for {expected}"
            )
    if sizes.query % sizes.key:
        raise InputError(f"{file_name}: wq has {sizes.query} columns, not a multiple of wk's {sizes.key}")

    matrices: dict[Slot, Matrix] = {(role, None): _matrix(arrays[role.easylm], None, 0) for role in outer}
    for layer in range(layers):
        for role in tensors.LAYER_ROLES:
            matrices[role, layer] = _matrix(
                arrays[role.easylm_name(_STACK if stacked else layer)], axis, layer
            )
    return Weights(sizes, matrices, axis)


def _check_layer_count(layers: int, file_name: str) -> None:
    if layers > MAX_LAYERS:
        raise InputError(f"{file_name} has {layers:,} layers, over the limit of {MAX_LAYERS:,}")


def _check_names(arrays: Mapping[str, StoredArray], roles: Mapping[str, Role], file_name: str) -> None:
    unknown = [name for name in arrays if name not in roles]
    missing = [name for name in roles if name not in arrays]
    if unknown:
        lacks = f", and lacks {some_of(missing, 3)}" if missing else ""
        raise InputError(
            f"{file_name} has weights that LLaMA has no place for: {some_of(unknown)}{lacks}. "
            "streamconv converts only LLaMA 1 to 3"
        )
    if missing:
        raise InputError(
            f"{file_name} is missing {some_of(missing)}. It was probably cut short between two "
            "records; fetch it again or use another checkpoint"
        )


def _check_kinds(
    arrays: Mapping[str, StoredArray], roles: Mapping[str, Role], stacked: bool, file_name: str
) -> None:
    for name, role in roles.items():
        shape, dtype = arrays[name].shape, arrays[name].dtype
        rank = len(role.axes) + (stacked and role in tensors.LAYER_ROLES)
        if dtype not in BY_LABEL:
            raise InputError(f"{file_name}: {name} is {dtype}; weights must be one of {', '.join(BY_LABEL)}")
        if len(shape) != rank or 0 in shape:
            raise InputError(f"{file_name}: {name} has shape {list(shape)}; it needs {rank} non-empty axes")


def _stack_axis(gate: tuple[int, ...], down: tuple[int, ...], hidden: int, stated: object, name: str) -> int:
    fitting = [axis for axis in (0, 1) if (gate[1 - axis], down[1 - axis]) == (hidden, gate[-1])]
    if len(fitting) < 2:
        return fitting[0] if fitting else 0  # If neither fits, the shape check names the weight.
    if stated not in (0, 1):
        raise InputError(
            f"{name}: the shapes do not show which axis holds the layers. "
            "Give the run's metadata.pkl, which has param_scan_axis, with --metadata"
        )
    return 1 if stated else 0


def _matrix(array: StoredArray, axis: int | None, layer: int) -> Matrix:
    dtype = BY_LABEL[array.dtype]
    if axis is None:
        return Matrix.dense(array.shape, dtype, array.extents)
    if axis == 0:
        rows, columns = (1, *array.shape[1:])[-2:]
        return Matrix(rows, columns, dtype, array.extents, layer * rows * columns, columns)
    if len(array.shape) == 2:
        columns, layers = array.shape
        return Matrix(1, columns, dtype, array.extents, layer, columns, spacing=layers)
    rows, layers, columns = array.shape
    return Matrix(rows, columns, dtype, array.extents, layer * columns, layers * columns)
