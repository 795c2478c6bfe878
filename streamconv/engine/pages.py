"""Large buffers straight from the kernel."""

from __future__ import annotations

import math
import mmap
import threading
from contextlib import suppress

import numpy as np

from streamconv.formats.dtypes import DType
from streamconv.storage import Array


def allocate(size: int) -> Array:
    """Page-aligned for direct writes, resident only once touched, and returned as soon as it is dropped."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # A transpose touches a new page with every row, and small pages swamp the TLB.
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Scratch(threading.local):
    """A buffer for each thread, reused from task to task, since fresh pages cost more than a copy."""

    def __init__(self, size: int) -> None:
        self._buffer, self._used = allocate(size), 0

    def clear(self) -> None:
        self._used = 0

    def take(self, shape: tuple[int, int], dtype: DType) -> Array:
        start, self._used = self._used, self._used + math.prod(shape) * dtype.itemsize
        return self._buffer[start : self._used].view(dtype.bits).reshape(shape)
