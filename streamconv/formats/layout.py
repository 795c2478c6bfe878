"""A stretch of an output file: bytes that are known beforehand, and slots for tensors' data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from streamconv.basics.dtypes import DType
from streamconv.formats.views import Extent
from streamconv.storage import OutputFile


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Slot:
    """Room for the next `size` bytes of an entry's data."""

    name: str
    size: int

    def __len__(self) -> int:
        return self.size


Segment = bytes | Slot


@dataclass(frozen=True)
class Layout:
    size: int
    literals: tuple[tuple[int, bytes], ...]  # With their offsets.
    slots: dict[str, tuple[Extent, ...]]
    check: Callable[[OutputFile], None] | None = None  # Has another reader look at the written file.


def lay_out(segments: Iterable[Segment], check: Callable[[OutputFile], None] | None = None) -> Layout:
    literals: list[tuple[int, bytes]] = []
    slots: dict[str, tuple[Extent, ...]] = {}
    offset = 0
    for segment in segments:
        if isinstance(segment, Slot):
            slots[segment.name] = (*slots.get(segment.name, ()), Extent(offset, segment.size))
        elif literals and literals[-1][0] + len(literals[-1][1]) == offset:
            literals[-1] = literals[-1][0], literals[-1][1] + segment
        else:
            literals.append((offset, segment))
        offset += len(segment)
    return Layout(offset, tuple(literals), slots, check)
