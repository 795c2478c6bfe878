"""The memory budget, shared out among threads. Converting and verifying both plan it here.

A lane is one thread with buffers of its own: a strip that the disk or a server fills, a block in which
a band of a tensor is assembled, and a tile that fits the processor's cache.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from streamconv.basics.arrays import ALIGNMENT, READ_MARGIN, Array, allocate, round_up
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import KIB, MIB
from streamconv.basics.system import allowed_cores
from streamconv.storage import File
from streamconv.storage.connections import (
    CONNECTION_MEMORY,
    LONGEST_RANGE,
    MOST_CONNECTIONS,
    MOST_RANGES,
    RANGE_BYTES,
)
from streamconv.storage.local_file import is_read_in_order
from streamconv.storage.remote.file import RemoteFile

# More lanes than this would only queue for the disk.
_MOST_LANES = 8
# A server is slow to answer, so it gets this many even on one core.
_REMOTE_LANES = 4
# Below the least sizes, requests would take most of the time. Above the largest, nothing is gained.
_LEAST_STRIP, _LEAST_BLOCK = 1 * MIB, 4 * MIB
_LARGEST_STRIP, LARGEST_BLOCK = 8 * MIB, 24 * MIB
# More lanes mean smaller blocks, and so shorter pieces in a spill (see spill.py). Below this length, the
# requests for the pieces cost more time than another lane saves.
_USEFUL_PIECE = 256 * KIB
# From a disk, a larger block saves more time than a larger strip, so the strip gets an eighth of their room.
_ROOM_PER_STRIP = 8
_LARGEST_STRIP_BESIDE_BLOCK = 3 * MIB
# Transfers set the speed, so they get this share of the memory above the least, as far as they can use it.
_SHARE_FOR_TRANSFERS = 0.75
_MOST_UPLOAD_BYTES = MOST_CONNECTIONS * 2 * CONNECTION_MEMORY
# With fewer chunks than this, the lanes would keep overtaking them.
_LEAST_CHUNKS_AHEAD, CHUNK_MEMORY = 8, LONGEST_RANGE + CONNECTION_MEMORY
MOST_TRANSFER_BYTES = _MOST_UPLOAD_BYTES + MOST_CONNECTIONS * CHUNK_MEMORY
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
    largest_spill: int  # The largest matrix that is transposed.
    uploads: bool = False  # If so, `shared` includes one connection for each upload.
    afterwards: int = 0  # For checking the result, which the same budget must allow.


@dataclass(frozen=True)
class Lanes:
    count: int
    strip_bytes: int
    block_bytes: int
    tile_bytes: int
    spare_bytes: int  # What the budget has left, in which a spill's bands can wait.
    upload_bytes: int = 0  # For further connections of uploads.
    chunks_ahead: int = 0  # Of a remote source, each with a connection; see read_ahead.py.


class _Lane(NamedTuple):
    """The memory of one lane."""

    strip: int
    block: int  # 0 if it assembles nothing.
    other: int  # Its tile, its kernels' temporary arrays and its connections.

    @property
    def size(self) -> int:
        return self.strip + self.block + self.other


def size_lanes(budget: Budget, needs: Needs, files: Iterable[File]) -> Lanes:
    """Start from one lane of the least size. Transfers, more lanes and larger buffers then share the rest."""
    files = list(files)
    read_memory = max((file.read_memory for file in files), default=0)
    is_remote = read_memory > 0
    least = _least_lane(needs, is_remote)
    spare = budget.spare(least_memory(needs, read_memory)) - needs.shared - read_memory

    for_transfers = int((spare - least.size) * _SHARE_FOR_TRANSFERS)
    upload_bytes = min(for_transfers // (3 if is_remote else 1), _MOST_UPLOAD_BYTES) if needs.uploads else 0
    chunks = min((for_transfers - upload_bytes) // CHUNK_MEMORY, MOST_CONNECTIONS)
    converts = needs.afterwards > 0  # A comparison does not read ahead.
    if chunks < _LEAST_CHUNKS_AHEAD or not (converts and any(isinstance(f, RemoteFile) for f in files)):
        chunks = 0
    spare -= upload_bytes + chunks * CHUNK_MEMORY
    count = _lane_count(spare, least, needs.largest_spill, is_remote)
    if any(map(is_read_in_order, {file.location for file in files})):
        count = 1
    lane = _grown(least, spare // count, is_remote)
    left = max(spare - count * lane.size - _MARGIN, 0)
    return Lanes(count, lane.strip, lane.block, needs.tile, left, upload_bytes, chunks)


def least_memory(needs: Needs, read_memory: int) -> int:
    return max(needs.shared + read_memory + _least_lane(needs, read_memory > 0).size, needs.afterwards)


def _least_lane(needs: Needs, is_remote: bool) -> _Lane:
    return _Lane(
        strip=round_up(max(needs.strip, _LEAST_STRIP)),
        block=needs.block and round_up(max(needs.block, _LEAST_BLOCK)),
        other=needs.tile + needs.temporary + (CONNECTION_MEMORY if is_remote else 0),
    )


def _lane_count(spare: int, least: _Lane, largest_spill: int, is_remote: bool) -> int:
    # One more than there are cores, since one is always waiting for the disk.
    wanted = max(allowed_cores() + 1, _REMOTE_LANES if is_remote else 0)
    # A piece is about block² / matrix bytes long, so this block gives pieces of the useful length.
    useful_block = min(math.isqrt(largest_spill * _USEFUL_PIECE), LARGEST_BLOCK)
    useful = least._replace(block=max(least.block, useful_block))
    return max(min(wanted, _MOST_LANES, spare // useful.size), 1)


def _grown(least: _Lane, memory: int, is_remote: bool) -> _Lane:
    """The best lane that fits in `memory`."""
    other = least.other
    room = (memory - other) // ALIGNMENT * ALIGNMENT  # For the strip and the block.
    if is_remote:
        ranges = _ranges_that_fit(room, least.strip, least.block)
        other += (ranges - 1) * CONNECTION_MEMORY
        room -= (ranges - 1) * CONNECTION_MEMORY
        # The longest read that needs at most `ranges` connections. One read should fill the block.
        longest = LARGEST_BLOCK if ranges == MOST_RANGES else (ranges + 1) * RANGE_BYTES - ALIGNMENT
        best_strip = min(round_up(room // 2) if least.block else room, longest) + READ_MARGIN
    elif least.block:
        best_strip = min(room // _ROOM_PER_STRIP // ALIGNMENT * ALIGNMENT, _LARGEST_STRIP_BESIDE_BLOCK)
    else:
        best_strip = min(room, _LARGEST_STRIP)
    strip = max(least.strip, min(best_strip, room - least.block))
    block = least.block and max(least.block, min(room - strip, LARGEST_BLOCK))
    return _Lane(strip, block, other)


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
