"""Thread pools that stop together, promptly, when their owner fails or is interrupted."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

_this_thread = threading.local()


def raise_if_stopping() -> None:
    """Long waits and loops call this, so that Ctrl-C does not have to sit them out."""
    stopping = getattr(_this_thread, "stopping", None)
    if stopping is not None and stopping.is_set():
        raise CancelledError


class Workers:
    """Leaving the `with` block cancels what has not run, and waits for what is running."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._pools: list[ThreadPoolExecutor] = []

    def pool(self, threads: int) -> ThreadPoolExecutor:
        pool = ThreadPoolExecutor(threads, "streamconv", setattr, (_this_thread, "stopping", self._stopping))
        self._pools.append(pool)
        return pool

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        # One pool's task may be waiting on another's, so cancel everywhere before joining anywhere.
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools:
            pool.shutdown()
