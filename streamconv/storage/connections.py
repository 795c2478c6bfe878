"""One connection to a service is slow, so we use several, as far as the memory budget allows."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from streamconv.basics.sizes import MIB
from streamconv.basics.workers import raise_if_stopping

CONNECTION_MEMORY = 3 * MIB // 2  # Chunks on their way, and the buffers of TLS, as measured.
# A read is cut into ranges of at least this length, which are fetched side by side.
RANGE_BYTES, MOST_RANGES = 3 * MIB // 2, 8
# An upload sends nothing while it starts, finishes, or hashes a whole file for the Hub. So two run at once.
UPLOADS_AT_ONCE = 2
MOST_CONNECTIONS = 24  # For the parts of those two uploads together.
COPY_CONNECTIONS = 4  # For a copy within a bucket. They are few, as several shards are copied at once.
LEAST_UPLOAD_MEMORY = 8 * MIB  # For one connection for each upload, and the threads and sessions they need.


class Connections:
    """A limit that uploads share, so that each can use the connections that the others leave idle."""

    def __init__(self, count: int) -> None:
        self.count, self._free = count, threading.Semaphore(count)

    @contextmanager
    def take_one(self) -> Iterator[None]:
        """Wait until one is free, and hold it to the end of the `with` block, retries included."""
        while not self._free.acquire(timeout=0.1):
            raise_if_stopping()
        try:
            yield
        finally:
            self._free.release()
