"""How much memory a command may still take.

The budget measures the process rather than predicting it, since storage libraries and tokenizers vary
widely. Files are read and written past the page cache, so nearly all that counts is resident memory.

Two things limit it. `--max-memory` covers streamconv alone: Python, our imports, and whatever is
allocated from the start of the command. A container's limit covers a program that calls us as well.
"""

from __future__ import annotations

import ctypes
import math
import time

from streamconv.basics import system
from streamconv.basics.errors import UsageError
from streamconv.basics.sizes import KIB, MIB, format_size

DEFAULT_MAX_MEMORY = 256 * MIB

_OWN_SIZE = 36 * MIB  # About what Python takes with our imports.
_LARGEST_OWN_SIZE = 56 * MIB  # A larger process belongs to another program, which has called us.
# Thread stacks, library code that is paged in later, allocator slack, and pages on their way to the disk.
_SLACK = 4 * MIB
# Resident size differs a little from one start to the next, and a budget that we name has to work.
_JITTER = 3 * MIB
_SMALL_STEP = 8 * MIB
# Measured on 1,260 layers: what a tensor takes from its header to its place in a schedule, and what the
# smallest buffers add to that.
_BYTES_PER_TENSOR, _LEAST_BUFFERS = 9 * KIB // 2, 8 * MIB
_BYTES_PER_FURTHER_TENSOR = 3 * KIB  # For a second model, such as a base, which has no schedule of its own.
MANY_TENSORS = 1024  # Fewer take too little memory to be worth a check of their own.

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_last_trim = 0.0


class BudgetError(UsageError):
    """The job needs more memory than it may take."""


def return_freed_memory(at_most_every: float = 0) -> None:
    """glibc keeps what has been freed, such as a tokenizer's tables, and that counts against the budget."""
    global _last_trim
    if _malloc_trim and time.monotonic() - _last_trim >= at_most_every:
        _last_trim = time.monotonic()
        _malloc_trim(0)


class Budget:
    def __init__(self, max_memory: int | None) -> None:
        self.max_memory = max_memory  # As the user gave it.
        self._limit = DEFAULT_MAX_MEMORY if max_memory is None else max_memory
        self._at_start = start = system.process_memory()
        has_caller = start.resident > _LARGEST_OWN_SIZE
        self._own_size = _OWN_SIZE if has_caller else start.resident
        self._container = system.container_room()  # What the container leaves for streamconv.
        if has_caller and self._container is not None:
            self._container = max(self._container - start.anonymous, 0) + self._own_size
        # Files on a tmpfs count against this, but not against the default budget, which nobody asked for.
        self._cap = min((cap for cap in (max_memory, self._container) if cap is not None), default=None)
        self._in_tmpfs = 0
        self._has_listed_tensors = False

    @property
    def is_capped(self) -> bool:
        """Whether the user or a container has set a limit, which the page cache counts against too."""
        return self._cap is not None

    def spare(self, least: int) -> int:
        """The bytes that may still be allocated for the main job. Refuses if that is under `least`."""
        return self._room(least, "this job; the least that works is")

    def require(self, amount: int, step: str) -> None:
        """Refuse a step of the preparation before it takes this memory. Later steps may need more."""
        # A budget that Python alone exceeds will be refused in any case. Small steps are let through then,
        # so that the refusal comes from `spare`, which knows what the whole job needs.
        if amount > _SMALL_STEP or self._limit > _OWN_SIZE:
            self._room(amount, f"{step}, which needs at least")

    def require_for_tensors(self, count: int) -> None:
        """Refuse a model of this many tensors before they are listed, and name the whole job's need."""
        if count < MANY_TENSORS:
            return
        if self._has_listed_tensors:  # A base or OUTPUT, which the figure for the first model allowed for.
            amount = count * _BYTES_PER_FURTHER_TENSOR
        else:
            amount = count * _BYTES_PER_TENSOR + _LEAST_BUFFERS
        self._room(amount, f"{count:,} tensors, which need about")
        self._has_listed_tensors = True

    def charge_files(self, folder: str, size: int) -> None:
        """Say that the command will hold files of this size in `folder`, in place of any said before."""
        self._in_tmpfs = size if system.is_tmpfs(folder) else 0
        available = system.available_memory()
        if available is not None and self._in_tmpfs > available:
            raise BudgetError(
                f"{folder} is a tmpfs, whose files are kept in memory: they need {format_size(size)}, and "
                f"{format_size(available)} is available. Put OUTPUT and TMPDIR on a disk"
            )

    def _room(self, least: int, job: str) -> int:
        """What may still be allocated. If under `least`, refuses with "... is too small for {job} 70MiB"."""
        return_freed_memory()
        now, start = system.process_memory(), self._at_start
        held = self._own_size + max(now.resident - start.resident, 0) + _SLACK
        peak_so_far = self._own_size + now.peak - start.peak
        needed = max(held + least, peak_so_far)
        limit = self._limit if self._cap is None else min(self._limit, self._cap - self._in_tmpfs)
        if needed > limit:
            raise self._too_small(job, needed + self._in_tmpfs)
        return limit - held

    def _too_small(self, job: str, needed: int) -> BudgetError:
        if self._container is not None and needed > self._container:
            limit = f"the {self._container / MIB:.0f}MiB that this container has free for streamconv"
            remedy = ". Raise the container's memory limit"
        elif self.max_memory is None:
            limit = f"the default budget of {self._limit // MIB}MiB"
            remedy = ". Pass that as --max-memory"
        else:
            limit, remedy = f"--max-memory {self._limit / MIB:.4g}MiB", ""
        if self._in_tmpfs:
            remedy = ". Files on a tmpfs are memory too; put OUTPUT and TMPDIR on a disk"
        return BudgetError(f"{limit} is too small for {job} {math.ceil((needed + _JITTER) / MIB)}MiB{remedy}")
