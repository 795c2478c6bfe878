"""Hints to the kernel's page cache. Each does nothing where the system lacks it."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from streamconv.sizes import KIB, MIB
from streamconv.workers import raise_if_stopping

_PREFETCH_STEP = 16 * MIB


def room() -> int:
    """About how much the cache can hold: the available memory, or less under a container's limit."""
    limits = []
    with suppress(OSError):
        available = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        limits += [int(kib) * KIB for kib in available]
        for version_1, group in re.findall(
            rb"(?m)^\d+:(memory)?:/(.*)", Path("/proc/self/cgroup").read_bytes()
        ):
            root, name = (
                ("/sys/fs/cgroup/memory", "limit_in_bytes") if version_1 else ("/sys/fs/cgroup", "max")
            )
            own = Path(os.fsdecode(group))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # A level with no limit has no file, or says "max".
                    limits.append(int(Path(root, level, f"memory.{name}").read_text()))
    return min(limits, default=0)


def request_if_absent(descriptor: int, offsets: range, length: int) -> None:
    """Ask for scattered pieces all at once, so that the disk does not serve them one by one."""
    if hasattr(os, "RWF_NOWAIT") and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            try:
                os.preadv(descriptor, [bytearray(1)], offsets[-1] + length // 2, os.RWF_NOWAIT)
            except BlockingIOError:
                for offset in offsets:
                    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)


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
