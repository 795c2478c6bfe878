"""Hints to the kernel's page cache. Each does nothing where the system lacks it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from streamconv.sizes import MIB
from streamconv.workers import raise_if_stopping

_PREFETCH_STEP = 16 * MIB


def prefetch(descriptor: int, offset: int, length: int) -> None:
    """Load a range without copying it.

    Sending it to /dev/null uses ordinary read-ahead. POSIX_FADV_WILLNEED takes only one read-ahead
    window per call and fills the cache with single pages, which costs half as much CPU time again.
    """
    if sys.platform == "linux":
        with suppress(OSError), open(os.devnull, "wb") as sink:
            for start in range(offset, offset + length, _PREFETCH_STEP):
                raise_if_stopping()
                os.sendfile(sink.fileno(), descriptor, start, min(_PREFETCH_STEP, offset + length - start))


def release(descriptor: int, offset: int, length: int) -> None:
    """Drop a range's clean pages and start writing its dirty ones. Length 0 means to the end."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)
