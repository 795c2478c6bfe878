"""How much memory a run may still take. Files go past the page cache, so this is nearly all resident."""

from __future__ import annotations

import ctypes
import time

from streamconv import system
from streamconv.errors import UsageError
from streamconv.sizes import MIB, format_size

DEFAULT_MAX_MEMORY = 256 * MIB
# Python with our imports takes about 36 MiB. A process that is far larger when it calls us has a host
# program, such as one that has loaded torch, whose memory is not charged to the budget.
_OWN_SIZE, _LARGEST_OWN_SIZE = 36 * MIB, 56 * MIB
# Thread stacks, library code that is paged in later, allocator slack, and pages on their way to the disk.
_SLACK = 4 * MIB
# Resident size differs a little from run to run, and a suggested budget has to work next time.
_JITTER = 3 * MIB
_SMALL_STEP = 8 * MIB


class BudgetError(UsageError):
    """The job needs more memory than it may take."""


_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_last_trim = 0.0


def return_freed_memory(at_most_every: float = 0) -> None:
    """glibc keeps what has been freed, such as a tokenizer's tables, and that counts against the budget."""
    global _last_trim
    if _malloc_trim and time.monotonic() - _last_trim >= at_most_every:
        _last_trim = time.monotonic()
        _malloc_trim(0)


class Budget:
    """Measures the process rather than predicting it, as back ends and tokenizers vary widely."""

    def __init__(self, max_memory: int | None) -> None:
        self.max_memory = max_memory  # As the user gave it.
        self._max_memory = DEFAULT_MAX_MEMORY if max_memory is None else max_memory
        self._at_start = system.process_memory()
        self._container = system.container_room()
        # What may be held in all, page cache and files on a tmpfs included. None where nothing limits it.
        self._total = min((cap for cap in (max_memory, self._container) if cap is not None), default=None)
        self._in_tmpfs = 0

    @property
    def is_capped(self) -> bool:
        return self._total is not None

    def spare(self, least: int) -> int:
        """Return the bytes that may still be allocated, or refuse if that is under `least`."""
        return self._room(least, "this job; the least that works is")

    def require(self, amount: int, step: str) -> None:
        """Refuse a step of the preparation before it takes the memory. Later steps may need more."""
        # A budget that Python alone exceeds is better refused later, with the least for the whole job.
        if amount > _SMALL_STEP or self._max_memory > _OWN_SIZE:
            self._room(amount, f"{step}, which needs at least")

    def _room(self, least: int, job: str) -> int:
        return_freed_memory()
        now, start = system.process_memory(), self._at_start
        own = start.resident if start.resident <= _LARGEST_OWN_SIZE else _OWN_SIZE
        held = own + max(now.resident - start.resident, 0) + _SLACK
        needed = max(held + least, own + now.peak - start.peak)
        limit = self._max_memory
        if self._total is not None:
            limit = min(limit, self._total - self._in_tmpfs)
        if needed > limit:
            raise self._too_small(job, needed + self._in_tmpfs)
        return limit - held

    def _too_small(self, job: str, needed: int) -> BudgetError:
        limit = f"--max-memory {self._max_memory / MIB:.4g}MiB"
        if self._container is not None and needed > self._container:
            limit = f"the {self._container / MIB:.0f}MiB that this container has free"
        tmpfs = ". Files on a tmpfs are memory too; put OUTPUT and TMPDIR on a disk" if self._in_tmpfs else ""
        return BudgetError(f"{limit} is too small for {job} {-(-(needed + _JITTER) // MIB)}MiB{tmpfs}")

    def charge_files(self, folder: str, size: int) -> None:
        """Say that the run will hold files of this size in `folder`, in place of any said before."""
        self._in_tmpfs = size if system.is_tmpfs(folder) else 0
        available = system.available_memory()
        if available is not None and self._in_tmpfs > available:
            raise BudgetError(
                f"{folder} is a tmpfs, whose files are memory: they need {format_size(size)}, and "
                f"{format_size(available)} is available. Put OUTPUT and TMPDIR on a disk"
            )
