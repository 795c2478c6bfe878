"""One connection to a service is slow, so we use several, as far as the memory budget allows."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from streamconv.basics.arrays import round_up, split
from streamconv.basics.sizes import KIB, MIB
from streamconv.basics.workers import raise_if_stopping, side_by_side

T = TypeVar("T")

# A read is cut into ranges of a length between these two, of which this many are fetched side by side.
RANGE_BYTES, LONGEST_RANGE, MOST_RANGES = 3 * MIB // 2, 3 * MIB, 8
CONNECTION_MEMORY = 4 * MIB  # A client may hold a whole range, beside the buffers of TLS.
PIECE_BYTES = 256 * KIB  # What passes between a client and us at a time, where we may choose.
UPLOADS_AT_ONCE = 2  # An upload sends nothing while it starts or finishes.
MOST_CONNECTIONS = 32  # For all uploads together, and as many for reading ahead.
MOST_KEPT_OPEN = 4 * MOST_CONNECTIONS
COPY_CONNECTIONS = 4  # For a copy within a bucket. They are few, as several shards are copied at once.
_LEAST_PART_BYTES = 8 * MIB  # Shorter parts would spend more of their time waiting for replies.


class Connections:
    """A limit that uploads share, so that each can use the connections that the others leave idle."""

    def __init__(self, count: int) -> None:
        self.count, self._free = count, threading.Semaphore(count)

    def equal_parts(self, size: int, most: int, least_bytes: int = _LEAST_PART_BYTES) -> list[range]:
        """All but the last have one length, and each connection gets as many, so that they end together."""
        count = min(max(size // least_bytes, 1), most)
        if count > self.count:
            count -= count % self.count
        return split(size, round_up(-(-size // count))) if size else [range(0)]

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        return side_by_side([partial(self._when_one_is_free, task) for task in tasks], self.count)

    def _when_one_is_free(self, task: Callable[[], T]) -> T:
        while not self._free.acquire(timeout=0.1):
            raise_if_stopping()
        try:
            return task()
        finally:
            self._free.release()
