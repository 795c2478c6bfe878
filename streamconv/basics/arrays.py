"""Buffers that the disk can fill and empty directly."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Direct reads and writes need their address, offset and length to be multiples of this.
ALIGNMENT = max(4096, mmap.PAGESIZE)
# A read is widened to whole blocks, so its buffer must be this much longer than the bytes wanted.
READ_MARGIN = 2 * ALIGNMENT


def round_up(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def allocate(size: int) -> Array:
    """Aligned, resident only once touched, and returned to the system as soon as it is dropped."""
    try:
        pages = mmap.mmap(-1, round_up(max(size, 1)), mmap.MAP_PRIVATE)
    except OSError as error:  # Callers would report an OSError as the fault of a file.
        raise MemoryError from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # A transpose touches a new page with every row, and small pages swamp the TLB.
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def split(count: int, most: int) -> list[range]:
    return [range(start, min(start + most, count)) for start in range(0, count, most)]


def split_evenly(count: int, most: int) -> list[range]:
    """As few ranges as `split` gives, but without a short one at the end."""
    parts = -(-count // most)
    return split(count, -(-count // parts))
