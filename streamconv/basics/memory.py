"""How much memory a command may still take.

A job is refused if it needs more than is free, on the machine or in its container, or more than --max-memory.
Without --max-memory it leaves most of what is free to its neighbours. It is allowed one layer of the model,
in which each byte moves only once, but at most a quarter of what is free. A job that needs more gets it.

The budget measures the process rather than predicting it, since storage libraries and tokenizers vary
widely. Files are read and written past the page cache, so nearly all that counts is resident memory. When
streamconv is called as a library, the caller's allocations look like ours. They may shrink our buffers and
use up what is free, but they cause no refusal under --max-memory, which covers streamconv alone.
"""

from __future__ import annotations

import ctypes
import math
import sys
import time

from streamconv.basics import system
from streamconv.basics.errors import UsageError
from streamconv.basics.sizes import KIB, MIB

_NO_LIMIT = sys.maxsize
_USUAL_ALLOWANCE = 256 * MIB  # Unless a layer is larger.
_ROOM_TO_WORK = 1.25  # A job is allowed this multiple of the least that works, in which it would crawl.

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


class Budget:
    def __init__(self, max_memory: int | None) -> None:
        self.max_memory = max_memory  # As the user gave it.
        self._at_start = start = system.process_memory()
        self._own_size = start.resident if system.process_is_ours else min(start.resident, _OWN_SIZE)
        self._free, self._place = system.available_memory() or _NO_LIMIT, "machine"
        if (container := system.container_room()) is not None:
            held_by_caller = max(start.anonymous - self._own_size, 0)
            if container - held_by_caller < self._free:
                self._free, self._place = max(container - held_by_caller, 0), "container"
        # Whether the user or a container has set a limit, which the page cache counts against too.
        self.is_capped = max_memory is not None or container is not None
        self._cap = _NO_LIMIT if max_memory is None else max_memory
        self._allowance = max_memory or min(_USUAL_ALLOWANCE, self._free // 4)
        self._wishes: dict[str, int] = {}  # In bytes, for each purpose.
        self._tmpfs_of_earlier_steps = self._tmpfs_of_output = 0
        self.start_step(later_steps=0)

    @property
    def allowed(self) -> int:
        """What the command may take, as far as its work is known yet."""
        return min(self._allowance, self._cap, self._free)

    def allow_up_to(self, size: int, purpose: str) -> None:
        """Say how much memory would make the job faster. This changes nothing under --max-memory."""
        self._wishes[purpose] = max(self._wishes.get(purpose, 0), size)
        if self._free != _NO_LIMIT:  # Not every system says what is free.
            self._allowance = max(self._allowance, min(sum(self._wishes.values()), self._free // 4))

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
        self._make_room(least, "this job; the least that works is")
        growth = max(system.process_memory().resident - self._at_start.resident, 0)
        own_growth = growth if system.process_is_ours else min(growth, _MOST_OWN_GROWTH)
        room = min(
            self._allowance - own_growth,  # Files on a tmpfs count only against the limits.
            self._cap - self._in_tmpfs - own_growth,
            self._free - self._in_tmpfs - growth,
        )
        return max(room - self._own_size - _SLACK, least)

    def require(self, amount: int, activity: str) -> None:
        """Refuse a part of the preparation before it takes this memory. The main job may need more."""
        # A budget that Python alone exceeds will be refused in any case. Small amounts are let through then,
        # so that the refusal comes from `spare`, which knows what the whole job needs.
        if amount > _SMALL_AMOUNT or self._cap > _OWN_SIZE:
            self._make_room(amount, f"{activity}, which needs at least")

    def require_for_tensors(self, count: int) -> None:
        """Refuse a model of this many tensors before they are listed, and name the whole job's need."""
        if count < MANY_TENSORS:
            return
        if self._has_listed_tensors:  # A base or OUTPUT, which the figure for the first model allowed for.
            amount = count * BYTES_PER_FURTHER_TENSOR
        else:
            amount = count * _BYTES_PER_TENSOR + _LEAST_BUFFERS
        self._make_room(amount, f"{count:,} tensors, which need about")
        self._has_listed_tensors = True

    def charge_files(self, folder: str, temporary: int, output: int = 0) -> None:
        """Say that this step will hold files of these sizes in `folder`, in place of any said before.

        Its output stays, and every later step will add as much.
        """
        if not system.is_tmpfs(folder):
            temporary = output = 0
        size = temporary + output * (1 + self._later_steps)
        self._in_tmpfs, self._tmpfs_of_output = self._tmpfs_of_earlier_steps + size, output

    def _make_room(self, amount: int, purpose: str) -> None:
        """Raise the allowance so that this much more fits, or refuse. `purpose` leads up to the figure."""
        return_freed_memory()
        now, start = system.process_memory(), self._at_step
        needed = self._own_size + _SLACK + amount
        with_growth = needed + max(now.resident - start.resident, 0)
        if system.process_is_ours:
            needed = with_growth = max(with_growth, self._own_size + now.peak - start.peak)
        if with_growth + self._in_tmpfs > self._free:
            limit = f"the {self._free / MIB:.0f}MiB that this {self._place} has free"
            remedy = ". Raise the container's memory limit" if self._place == "container" else ""
            needed = with_growth
        elif needed + self._in_tmpfs > self._cap:
            limit, remedy = f"--max-memory {self._cap / MIB:.4g}MiB", ""
        else:
            self._allowance = max(self._allowance, int(needed * _ROOM_TO_WORK))
            return
        if self._in_tmpfs:
            remedy = ". Files on a tmpfs are memory too; put OUTPUT and TMPDIR on a disk"
        enough = math.ceil((needed + self._in_tmpfs + _JITTER) / MIB)
        raise BudgetError(f"{limit} is too small for {purpose} {enough}MiB{remedy}")
