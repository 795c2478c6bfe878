"""The memory budget, shared out among threads. Converting and verifying both plan it here.

A lane is one thread with buffers of its own: a strip that the disk or a server fills, a block in which
a band of a tensor is assembled, and a tile that fits the processor's cache.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from streamconv.arrays import ALIGNMENT, Array, allocate, round_up
from streamconv.memory import Budget
from streamconv.sizes import MIB
from streamconv.storage import File
from streamconv.storage.interfaces import CONNECTION_MEMORY, MOST_CONNECTIONS
from streamconv.system import allowed_cores

# More lanes than this would only queue for the disk.
_MOST_LANES = 8
# A server is slow to answer, so it gets this many even on one core.
_REMOTE_LANES = 4
# Below these sizes, requests would take most of the time. Above those, nothing is gained.
_LEAST_STRIP, _LEAST_BLOCK = 1 * MIB, 4 * MIB
_LARGEST_STRIP, _LARGEST_REMOTE_STRIP, LARGEST_BLOCK = 8 * MIB, 16 * MIB, 20 * MIB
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
    uploads: bool = False  # Then `shared` pays for one connection, and more would be of use.


@dataclass(frozen=True)
class Lanes:
    count: int
    strip_bytes: int
    block_bytes: int
    tile_bytes: int
    spare_bytes: int  # What the budget has left, in which a spill's bands can wait.
    upload_connections: int = 1


def size_lanes(budget: Budget, needs: Needs, files: Iterable[File]) -> Lanes:
    read_memory = max((file.read_memory for file in files), default=0)
    strip = round_up(max(needs.strip, _LEAST_STRIP))
    block = needs.block and round_up(max(needs.block, _LEAST_BLOCK))
    fixed, shared = needs.tile + needs.temporary, needs.shared + read_memory
    spare = budget.spare(shared + strip + block + fixed) - shared
    connections = _upload_connections(spare - strip - block - fixed) if needs.uploads else 1
    spare -= (connections - 1) * CONNECTION_MEMORY

    # One is always waiting for the disk.
    wanted = max(allowed_cores() + 1, _REMOTE_LANES if read_memory else 0)
    count = max(min(wanted, _MOST_LANES, spare // (strip + (block and max(block, _USEFUL_BLOCK)) + fixed)), 1)
    room = (spare // count - fixed) // ALIGNMENT * ALIGNMENT
    share = (
        min(room, 3 * LARGEST_BLOCK) // (3 if read_memory else 8) // ALIGNMENT * ALIGNMENT if block else room
    )
    strip = max(strip, min(share, room - block, _LARGEST_REMOTE_STRIP if read_memory else _LARGEST_STRIP))
    block = block and max(block, min(room - strip, LARGEST_BLOCK))
    left = max(spare - count * (strip + block + fixed) - _MARGIN, 0)
    return Lanes(count, strip, block, needs.tile, left, connections)


def _upload_connections(above_the_least: int) -> int:
    """They get up to half of what the budget has beyond the job's needs, as they set an upload's speed."""
    return min(1 + above_the_least // 2 // CONNECTION_MEMORY, MOST_CONNECTIONS)


class Buffers(threading.local):
    """Each thread that touches this gets its own, and keeps them, as fresh pages cost more than a copy."""

    def __init__(self, lanes: Lanes) -> None:
        whole = allocate(lanes.block_bytes + lanes.strip_bytes + lanes.tile_bytes)
        strip_start = round_up(lanes.block_bytes)
        self.block: Array = whole[: lanes.block_bytes]
        self.strip: Array = whole[strip_start : strip_start + lanes.strip_bytes]
        self.tile: Array = whole[len(whole) - lanes.tile_bytes :]
