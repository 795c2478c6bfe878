"""Large buffers straight from the kernel."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from streamconv.storage import Array


def allocate(size: int) -> Array:
    """Page-aligned for direct writes, resident only once touched, and returned as soon as it is dropped."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # A transpose touches a new page with every row, and small pages swamp the TLB.
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
