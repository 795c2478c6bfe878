"""Match named arrays to a family's rules, checking every name and shape, under either format's names."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum

from streamconv.basics.dtypes import BY_LABEL
from streamconv.basics.errors import IncompleteError, InputError, some_of
from streamconv.families import Family
from streamconv.families.family import Model
from streamconv.families.rules import LAYER, Axis, Role, Rule, Sizes
from streamconv.formats.views import StoredArray, View, Weight

MAX_LAYERS = 2000  # A 405B model has 126.
MAX_AXIS = 2**20  # The largest vocabulary in use has a quarter of this.

_STACK = "scan_decoder"  # LWM puts this in place of a layer's number, and all layers in one array.

Place = tuple[Role, int | None]  # A role and its layer.


class Naming(Enum):
    """How one format names and orients a family's weights. Each value is a field of `Rule`."""

    EASYLM = "easylm"
    HF = "hf"
    META = "meta"

    def name_of(self, rule: Rule, layer: int | str | None) -> str:
        return str(getattr(rule, self.value)).replace(LAYER, str(layer))

    def transposes(self, rule: Rule) -> bool:
        """Whether the format keeps this weight the other way round from transformers."""
        return rule.transposed and self is Naming.EASYLM

    def axes(self, rule: Rule) -> tuple[Axis, ...]:
        return rule.axes[::-1] if rule.transposed and self is not Naming.EASYLM else rule.axes

    def matrix_axes(self, rule: Rule) -> tuple[Axis, ...]:
        """Rows and columns, with a vector as one row."""
        return (1, *self.axes(rule))[-2:]

    def is_interleaved(self, model: Model) -> bool:
        """Whether rotary pairs are neighbours here, while transformers keeps them half a head apart."""
        return self is Naming.META or (self is Naming.EASYLM and model.interleaved)

    def interleaved_head(self, rule: Rule, model: Model) -> int | None:
        return model.head_dim if rule.rotary and self.is_interleaved(model) else None


EASYLM, HF, META = Naming


@dataclass(frozen=True)
class Weights:
    family: Family
    naming: Naming
    sizes: Sizes
    stored: dict[Place, Weight]
    stack_axis: int | None = None
    # Set for a base checkpoint whose JSON states its rotary layout, which need not be the source's.
    own_layout: str | None = None

    @property
    def is_checkpoint(self) -> bool:
        return self.naming is EASYLM

    def name_of(self, role: Role) -> str:
        """Of a weight outside the layers, whether it is stored or not."""
        return next(
            self.naming.name_of(rule, None) for rule in self.family.anatomy.rules if rule.role == role
        )

    def with_tied_weights(self) -> Weights:
        """With the embedding in place of a head that is not stored."""
        stand_ins: dict[Place, Weight] = {
            (rule.role, None): self.stored[rule.tied_to, None]
            for rule in self.family.anatomy.rules
            if rule.tied_to and self.has(rule.tied_to)
        }
        return replace(self, stored=stand_ins | self.stored)

    def has(self, role: Role) -> bool:
        return (role, None) in self.stored

    def get(self, rule: Rule, layer: int | None, model: Model) -> Weight:
        """With its rotary layout, which only the settings can tell."""
        is_reordered = rule.rotary and self.is_interleaved(model)
        return replace(
            self.stored[rule.role, layer], interleaved_head=model.head_dim if is_reordered else None
        )

    def is_interleaved(self, model: Model) -> bool:
        return self.own_layout == "interleaved" if self.own_layout else self.naming.is_interleaved(model)

    def summary(self) -> str:
        heads = [self.stored[role, None].name for role in self.family.heads().values() if self.has(role)]
        sizes = self.family.settings_in_shapes(self.sizes)
        return ", ".join([*(f"{name} {size}" for name, size in sizes.items()), *heads])


def places(family: Family, layers: int) -> list[tuple[Rule, int | None]]:
    """Every weight that a model may have, in the order of the family's rules, layer by layer."""
    per_layer = [rule for rule in family.anatomy.rules if rule.in_layers]
    found: list[tuple[Rule, int | None]] = []
    for rule in family.anatomy.rules:
        if not rule.in_layers:
            found.append((rule, None))
        elif rule is per_layer[0]:
            found += [(each, layer) for layer in range(layers) for each in per_layer]
    return found


@dataclass(frozen=True)
class Fit:
    """How a file's names fit a family's."""

    family: Family
    rules: dict[str, Rule]  # By the name of each array that is expected.
    layers: int | None  # None if they are stacked.
    unknown: list[str]
    missing: list[str]


def fit_names(family: Family, naming: Naming, names: Collection[str], source: str) -> Fit:
    prefix = next(
        naming.name_of(rule, LAYER).partition(LAYER)[0] for rule in family.anatomy.rules if rule.in_layers
    )
    numbers = (re.match(re.escape(prefix) + r"(0|[1-9][0-9]{0,8})\W", name) for name in names)
    layers = 1 + max((int(match[1]) for match in numbers if match), default=0)
    check_layer_count(layers, source)
    stacked = any(name.startswith(prefix + _STACK) for name in names)
    expected = {
        naming.name_of(rule, _STACK if stacked else layer): rule
        for rule, layer in places(family, 1 if stacked else layers)
    }
    rules = {name: rule for name, rule in expected.items() if name in names or not rule.optional}
    unknown, missing = (
        [name for name in names if name not in rules],
        [name for name in rules if name not in names],
    )
    return Fit(family, rules, None if stacked else layers, unknown, missing)


def check_layer_count(layers: int, source: str) -> None:
    if layers > MAX_LAYERS:
        raise InputError(f"{source} has {layers:,} layers, over the limit of {MAX_LAYERS:,}")


def match_weights(
    family: Family, naming: Naming, arrays: Mapping[str, StoredArray], source: str, stated_axis: object = None
) -> Weights:
    """`stated_axis` is the metadata's `param_scan_axis`, needed only if the shapes fit either."""
    fit = fit_names(family, naming, arrays, source)
    _check_names(fit, naming, source)
    for name, rule in fit.rules.items():
        _check_kind(
            arrays[name], len(rule.axes) + (fit.layers is None and rule.in_layers), f"{source}: {name}"
        )

    fitting, faults = {}, []
    for axis in (0, 1) if fit.layers is None else (None,):
        try:
            fitting[axis] = _sizes(fit, naming, arrays, axis, source)
        except InputError as fault:
            faults.append(fault)
    if not fitting:
        raise faults[0]
    if len(fitting) > 1 and stated_axis not in (0, 1):
        raise InputError(
            f"{source}: the shapes do not show which axis holds the layers. "
            "Give the run's metadata.pkl, which has param_scan_axis, with --metadata"
        )
    axis = next(iter(fitting)) if len(fitting) == 1 else int(bool(stated_axis))
    sizes = fitting[axis]
    check_layer_count(sizes.layers, source)
    if sizes.query_width % sizes.kv_width:
        raise InputError(
            f"{source}: the queries are {sizes.query_width} wide, which is no multiple of the keys' "
            f"width of {sizes.kv_width}"
        )

    stored = {}
    for rule, layer in places(family, sizes.layers):
        array = arrays.get(naming.name_of(rule, layer if axis is None else _STACK))
        if array:
            view, flipped = view_of(array) if layer is None or axis is None else _layer_of(array, axis, layer)
            stored[rule.role, layer] = Weight(
                naming.name_of(rule, layer), view, naming.transposes(rule) != flipped
            )
    return Weights(family, naming, sizes, stored, axis)


def _check_names(fit: Fit, naming: Naming, source: str) -> None:
    if fit.unknown:
        lacks = f", and lacks {some_of(fit.missing, 3)}" if fit.missing else ""
        biases = any(name.endswith("bias") for name in fit.unknown)
        raise InputError(
            f"{source} has weights that {fit.family.title} has no place for: {some_of(fit.unknown)}{lacks}"
            + (f". No {fit.family.title} trainer has such biases" if biases else "")
        )
    if fit.missing and naming is EASYLM:
        raise IncompleteError(
            f"{source} is missing {some_of(fit.missing)}. It may have been cut short between two tensors, "
            "which leaves no other trace. If so, copy it again or use another checkpoint"
        )
    if fit.missing:
        raise InputError(
            f"{source} is missing {some_of(fit.missing)}, which a {fit.family.title} model needs"
        )


def _check_kind(array: StoredArray, rank: int, label: str) -> None:
    if array.dtype not in BY_LABEL:
        raise InputError(
            f"{label} is {array.dtype}; weights must be one of {', '.join(BY_LABEL)}, and not quantized"
        )
    if len(array.shape) != rank or 0 in array.shape:
        raise InputError(f"{label} has shape {list(array.shape)}; it needs {rank} non-empty axes")
    if max(array.shape) > MAX_AXIS:
        raise InputError(f"{label} has shape {list(array.shape)}, over the limit of {MAX_AXIS:,} for an axis")


def _sizes(
    fit: Fit, naming: Naming, arrays: Mapping[str, StoredArray], axis: int | None, source: str
) -> Sizes:
    """The first weight that has an axis gives its size, and every other must agree."""
    known = {} if fit.layers is None else {"layers": fit.layers}
    for name, rule in fit.rules.items():
        axes, shape = list(naming.axes(rule)), list(arrays[name].shape)
        if axis is not None and rule.in_layers:
            axes.insert(axis, "layers")
        expected = [
            label if isinstance(label, int) else known.setdefault(label, size)
            for label, size in zip(axes, shape, strict=True)
        ]
        if shape != expected:
            raise InputError(
                f"{source}: {name} has shape {shape}, where the other weights call for {expected}"
            )
    known.setdefault("query_width", known["hidden"])
    known.setdefault("kv_width", known["query_width"])
    return Sizes(**known)


def view_of(array: StoredArray) -> tuple[View, bool]:
    """Also says whether the view's rows are the array's columns."""
    rows, columns = (1, *array.shape)[-2:][:: -1 if array.column_major else 1]
    return View(array.file, BY_LABEL[array.dtype], array.extents, rows, columns, columns), array.column_major


def _layer_of(stack: StoredArray, axis: int, layer: int) -> tuple[View, bool]:
    file, dtype, extents = stack.file, BY_LABEL[stack.dtype], stack.extents
    if axis == 0:
        rows, columns = (1, *stack.shape[1:])[-2:]
        return View(file, dtype, extents, rows, columns, columns, layer * rows * columns), False
    rows, layers, columns = (*stack.shape, 1)[:3]  # Here a vector is a column.
    return View(file, dtype, extents, rows, columns, layers * columns, layer * columns), len(stack.shape) == 2
