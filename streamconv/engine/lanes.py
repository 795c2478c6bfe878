"""The memory budget, shared out among threads. Converting and verifying both plan it here.

A lane is one thread with buffers of its own: a strip that the disk or a server fills, a block in which
a band of a tensor is assembled, and a tile that fits the processor's cache.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from streamconv.arrays import ALIGNMENT, READ_MARGIN, Array, allocate, round_up
from streamconv.memory import Budget
from streamconv.sizes import MIB
from streamconv.storage import File
from streamconv.storage.interfaces import (
    CONNECTION_MEMORY,
    MOST_CONNECTIONS,
    MOST_RANGES,
    RANGE_BYTES,
    UPLOADS_AT_ONCE,
)
from streamconv.system import allowed_cores

# More lanes than this would only queue for the disk.
_MOST_LANES = 8
# A server is slow to answer, so it gets this many even on one core.
_REMOTE_LANES = 4
# Below these sizes, requests would take most of the time. Above those, nothing is gained.
_LEAST_STRIP, _LEAST_BLOCK = 1 * MIB, 4 * MIB
_LARGEST_STRIP, LARGEST_BLOCK = 8 * MIB, 20 * MIB
# A spill's pieces grow with the square of the block, so one more lane is not worth a block under this.
_USEFUL_BLOCK = 7 * MIB
# Spare memory only saves a little time, so this much of it is left as a margin.
_MARGIN = 4 * MIB


@dataclass(frozen=True)
class Needs:
    """The least that a job needs, in bytes."""

    strip: int
    block: int  # 0 if it assembles nothing.
    tile: int
    temporary: int  # What each lane's kernels allocate as they go.
    shared: int  # Outside the lanes.
    uploads: bool = False  # Then `shared` pays for one connection each, and more would be of use.


@dataclass(frozen=True)
class Lanes:
    count: int
    strip_bytes: int
    block_bytes: int
    tile_bytes: int
    spare_bytes: int  # What the budget has left, in which a spill's bands can wait.
    upload_connections: int = 1  # For each upload.


def size_lanes(budget: Budget, needs: Needs, files: Iterable[File]) -> Lanes:
    read_memory = max((file.read_memory for file in files), default=0)
    is_remote = read_memory > 0
    strip = round_up(max(needs.strip, _LEAST_STRIP))
    block = needs.block and round_up(max(needs.block, _LEAST_BLOCK))
    fixed = needs.tile + needs.temporary + (CONNECTION_MEMORY if is_remote else 0)
    shared = needs.shared + read_memory
    spare = budget.spare(shared + strip + block + fixed) - shared

    upload_connections = 1
    if needs.uploads:  # They set the speed, so they get much of what the budget has above the least.
        share = (spare - strip - block - fixed) // (4 if is_remote else 2)
        upload_connections = min(1 + share // (UPLOADS_AT_ONCE * CONNECTION_MEMORY), MOST_CONNECTIONS)
        spare -= (upload_connections - 1) * UPLOADS_AT_ONCE * CONNECTION_MEMORY

    # One is always waiting for the disk.
    wanted = max(allowed_cores() + 1, _REMOTE_LANES if is_remote else 0)
    count = max(min(wanted, _MOST_LANES, spare // (strip + (block and max(block, _USEFUL_BLOCK)) + fixed)), 1)
    room = (spare // count - fixed) // ALIGNMENT * ALIGNMENT
    if is_remote:
        ranges = _ranges_that_fit(room, strip, block)
        fixed, room = fixed + (ranges - 1) * CONNECTION_MEMORY, room - (ranges - 1) * CONNECTION_MEMORY
        # The longest read that is cut into no more ranges than that. It is to fill a block at one go.
        longest = LARGEST_BLOCK if ranges == MOST_RANGES else (ranges + 1) * RANGE_BYTES - ALIGNMENT
        best_strip = min(round_up(room // 2) if block else room, longest) + READ_MARGIN
    else:
        share = min(room, 3 * LARGEST_BLOCK) // 8 // ALIGNMENT * ALIGNMENT if block else room
        best_strip = min(share, _LARGEST_STRIP)
    strip = max(strip, min(best_strip, room - block))
    block = block and max(block, min(room - strip, LARGEST_BLOCK))
    left = max(spare - count * (strip + block + fixed) - _MARGIN, 0)
    return Lanes(count, strip, block, needs.tile, left, upload_connections)


def _ranges_that_fit(room: int, least_strip: int, least_block: int) -> int:
    """How many a lane may fetch side by side. Each takes a connection, and its bytes in strip and block."""
    each = CONNECTION_MEMORY + RANGE_BYTES * (2 if least_block else 1)
    affordable = 1 + (room - least_strip - least_block) // CONNECTION_MEMORY
    return max(min((room + CONNECTION_MEMORY) // each, affordable, MOST_RANGES), 1)


class Buffers(threading.local):
    """Each thread that touches this gets its own, and keeps them, as fresh pages cost more than a copy."""

    def __init__(self, lanes: Lanes) -> None:
        whole = allocate(lanes.block_bytes + lanes.strip_bytes + lanes.tile_bytes)
        strip_start = round_up(lanes.block_bytes)
        self.block: Array = whole[: lanes.block_bytes]
        self.strip: Array = whole[strip_start : strip_start + lanes.strip_bytes]
        self.tile: Array = whole[len(whole) - lanes.tile_bytes :]
