"""How much of --max-memory is left for buffers."""

from __future__ import annotations

import ctypes
import re
import resource
import sys
from pathlib import Path

from streamconv.errors import UsageError
from streamconv.sizes import KIB, MIB, parse_size

DEFAULT_MAX_MEMORY = 256 * MIB
# Python with our imports takes about 35 MiB. What a process holds beyond this when it calls us
# belongs to a host program, such as one that has loaded torch, and is not charged to the budget.
_MOST_CHARGED_AT_START = 56 * MIB
# Thread stacks, library code that is paged in later, and allocator slack.
_SLACK = 8 * MIB
# Resident size differs a little from run to run, and a suggested budget has to work next time.
_JITTER = 3 * MIB


def _resident_and_peak() -> tuple[int, int]:
    if sys.platform == "linux":
        # Not getrusage: on Linux its peak starts at that of the process which launched us.
        status = dict(re.findall(rb"(VmRSS|VmHWM):\s*(\d+)", Path("/proc/self/status").read_bytes()))
        return int(status[b"VmRSS"]) * KIB, int(status[b"VmHWM"]) * KIB
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)
    return peak, peak


def _return_freed_memory() -> None:
    """glibc keeps what a tokenizer has freed, and that would count against the budget."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def parse_budget(max_memory: int | str | None) -> int:
    return DEFAULT_MAX_MEMORY if max_memory is None else parse_size(max_memory)


class Budget:
    """Measures the process rather than predicting it, as back ends and tokenizers vary widely."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._resident_at_start, self._peak_at_start = _resident_and_peak()

    def spare(self, least: int) -> int:
        """Return the bytes that may still be allocated, or refuse if that is under `least`."""
        _return_freed_memory()
        resident, peak = _resident_and_peak()
        at_start = min(self._resident_at_start, _MOST_CHARGED_AT_START)
        held = at_start + max(resident - self._resident_at_start, 0) + _SLACK
        needed = max(held + least, at_start + peak - self._peak_at_start)
        if needed > self.limit:
            raise UsageError(
                f"--max-memory {self.limit / MIB:.4g}MiB is too small for this job; "
                f"the least that works is {-(-(needed + _JITTER) // MIB)}MiB"
            )
        return self.limit - held
