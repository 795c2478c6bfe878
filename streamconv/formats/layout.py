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


Piece = bytes | Slot


@dataclass(frozen=True)
class Layout:
    size: int
    literals: tuple[tuple[int, bytes], ...]  # With their offsets.
    slots: dict[str, tuple[Extent, ...]]
    check: Callable[[OutputFile], None] | None = None  # Has another reader look at the written file.


def lay_out(pieces: Iterable[Piece], check: Callable[[OutputFile], None] | None = None) -> Layout:
    literals: list[tuple[int, bytes]] = []
    slots: dict[str, tuple[Extent, ...]] = {}
    offset = 0
    for piece in pieces:
        if isinstance(piece, Slot):
            slots[piece.name] = (*slots.get(piece.name, ()), Extent(offset, piece.size))
        elif literals and literals[-1][0] + len(literals[-1][1]) == offset:
            literals[-1] = literals[-1][0], literals[-1][1] + piece
        else:
            literals.append((offset, piece))
        offset += len(piece)
    return Layout(offset, tuple(literals), slots, check)
