"""How much memory a command may still take.

There is a limit, past which a job is refused: --max-memory, or else what the machine has free. It covers
streamconv alone, with Python and our imports. A container's limit covers a program that calls us as well.

Without --max-memory a job keeps well below the limit. It is allowed one layer of the model, in which each
byte moves only once, but at most a quarter of the free memory. A job that needs more gets what it needs.

The budget measures the process rather than predicting it, since storage libraries and tokenizers vary
widely. Files are read and written past the page cache, so nearly all that counts is resident memory. When
streamconv is called as a library, the caller's allocations look like ours. They may shrink our buffers, but
cause a refusal only under a container's limit.
"""

from __future__ import annotations

import ctypes
import math
import sys
import time
from typing import NamedTuple

from streamconv.basics import system
from streamconv.basics.errors import UsageError
from streamconv.basics.sizes import KIB, MIB, format_size

_NO_LIMIT = sys.maxsize
_USUAL_ALLOWANCE = 256 * MIB  # Unless a layer is larger.
_ROOM_TO_WORK = 64 * MIB  # For a job that outgrows its allowance, as it would crawl in the least that works.

_OWN_SIZE = 36 * MIB  # About what Python takes with our imports.
_MOST_OWN_GROWTH = 96 * MIB  # What a storage library and a large tokenizer's files add to that.
# Thread stacks, library code that is paged in later, allocator slack, and pages on their way to the disk.
_SLACK = 4 * MIB
# Resident size differs a little from one start to the next, and a budget that we name has to work.
_JITTER = 3 * MIB
_SMALL_AMOUNT = 8 * MIB
# Measured on 1,260 layers: what a tensor takes from its header to its place in a schedule, and what the
# smallest buffers add to that.
_BYTES_PER_TENSOR, _LEAST_BUFFERS = 21 * KIB // 4, 8 * MIB
BYTES_PER_FURTHER_TENSOR = 3 * KIB  # For a second model, such as a base, which has no schedule of its own.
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


class _Shortage(NamedTuple):
    """The words for a refusal."""

    limit: str
    enough: str
    remedy: str


class Budget:
    def __init__(self, max_memory: int | None) -> None:
        self.max_memory = max_memory  # As the user gave it.
        self._at_start = start = system.process_memory()
        self._own_size = start.resident if system.process_is_ours else min(start.resident, _OWN_SIZE)
        self._free, container = system.available_memory(), system.container_room()
        # Whether the user or a container has set a limit, which the page cache counts against too.
        self.is_capped = max_memory is not None or container is not None
        held_by_caller = max(start.anonymous - self._own_size, 0)
        self._container = _NO_LIMIT if container is None else max(container - held_by_caller, 0)
        if max_memory is None:
            self._limit, self._allowance = self._free or _NO_LIMIT, 0
            self.allow_for_layer(_USUAL_ALLOWANCE)
        else:
            self._limit = self._allowance = max_memory
        self._tmpfs_of_earlier_steps = self._tmpfs_of_output = 0
        self.start_step(later_steps=0)

    @property
    def allowed(self) -> int:
        """What the command may take, as far as its work is known yet."""
        return min(self._allowance, self._limit, self._container)

    def allow_for_layer(self, size: int) -> None:
        """Say how large one layer of the model is. This changes nothing under --max-memory."""
        most = _USUAL_ALLOWANCE if self._free is None else self._free // 4
        self._allowance = max(self._allowance, min(size, most))

    def start_step(self, later_steps: int) -> None:
        """Each step of a run is judged as the first was, so that a budget for one is enough for all.

        What the earlier steps have left in memory, mostly library code, only makes the buffers smaller.
        """
        return_freed_memory()
        self._at_step, self._later_steps = system.process_memory(), later_steps
        self._tmpfs_of_earlier_steps += self._tmpfs_of_output
        self._in_tmpfs, self._tmpfs_of_output = self._tmpfs_of_earlier_steps, 0
        self._has_listed_tensors = False

    def spare(self, least: int) -> int:
        """The bytes that may still be allocated for the main job. Refuses if that is under `least`."""
        if shortage := self._make_room(least):
            limit, enough, remedy = shortage
            raise BudgetError(f"{limit} is too small for this job; the least that works is {enough}{remedy}")
        growth = _growth(self._at_start, system.process_memory())
        own_growth = growth if system.process_is_ours else min(growth, _MOST_OWN_GROWTH)
        room = min(
            self._allowance - own_growth,  # Files on a tmpfs count only against the limits.
            self._limit - self._in_tmpfs - own_growth,
            self._container - self._in_tmpfs - growth,
        )
        return max(room - self._own_size - _SLACK, least)

    def require(self, amount: int, activity: str) -> None:
        """Refuse a part of the preparation before it takes this memory. The main job may need more."""
        # A budget that Python alone exceeds will be refused in any case. Small amounts are let through then,
        # so that the refusal comes from `spare`, which knows what the whole job needs.
        if (amount > _SMALL_AMOUNT or self._limit > _OWN_SIZE) and (shortage := self._make_room(amount)):
            limit, enough, remedy = shortage
            raise BudgetError(f"{limit} is too small for {activity}, which needs at least {enough}{remedy}")

    def require_for_tensors(self, count: int) -> None:
        """Refuse a model of this many tensors before they are listed, and name the whole job's need."""
        if count < MANY_TENSORS:
            return
        if self._has_listed_tensors:  # A base or OUTPUT, which the figure for the first model allowed for.
            amount = count * BYTES_PER_FURTHER_TENSOR
        else:
            amount = count * _BYTES_PER_TENSOR + _LEAST_BUFFERS
        if shortage := self._make_room(amount):
            limit, enough, remedy = shortage
            raise BudgetError(
                f"{limit} is too small for {count:,} tensors, which need about {enough}{remedy}"
            )
        self._has_listed_tensors = True

    def charge_files(self, folder: str, temporary: int, output: int = 0) -> None:
        """Say that this step will hold files of these sizes in `folder`, in place of any said before.

        Its output stays, and every later step will add as much.
        """
        if not system.is_tmpfs(folder):
            temporary = output = 0
        size = temporary + output * (1 + self._later_steps)
        self._in_tmpfs, self._tmpfs_of_output = self._tmpfs_of_earlier_steps + size, output
        if self._free is not None and self._in_tmpfs > self._free:
            raise BudgetError(
                f"{folder} is a tmpfs, whose files are kept in memory: they need "
                f"{format_size(self._in_tmpfs)}, and {format_size(self._free)} is available. Put OUTPUT and "
                "TMPDIR on a disk"
            )

    def _make_room(self, amount: int) -> _Shortage | None:
        """Raise the allowance so that this much more fits. Returns None, or else the words for a refusal."""
        return_freed_memory()
        now, start = system.process_memory(), self._at_step
        growth, least = _growth(start, now), self._own_size + _SLACK + amount
        needed = least
        if system.process_is_ours:
            needed = max(least + growth, self._own_size + now.peak - start.peak)
        if (in_container := max(needed, least + growth)) + self._in_tmpfs > self._container:
            limit = f"the {self._container / MIB:.0f}MiB that this container has free for streamconv"
            return self._shortage(limit, in_container, ". Raise the container's memory limit")
        if needed + self._in_tmpfs > self._limit:
            free = f"the {self._limit / MIB:.0f}MiB that this machine has free"
            given = f"--max-memory {self._limit / MIB:.4g}MiB"
            return self._shortage(free if self.max_memory is None else given, needed)
        if needed > self._allowance:
            self._allowance = needed + _ROOM_TO_WORK
        return None

    def _shortage(self, limit: str, needed: int, remedy: str = "") -> _Shortage:
        if self._in_tmpfs:
            remedy = ". Files on a tmpfs are memory too; put OUTPUT and TMPDIR on a disk"
        return _Shortage(limit, f"{math.ceil((needed + self._in_tmpfs + _JITTER) / MIB)}MiB", remedy)


def _growth(start: system.ProcessMemory, now: system.ProcessMemory) -> int:
    return max(now.resident - start.resident, 0)
