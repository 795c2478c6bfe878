"""Thread pools that stop together, promptly, when their owner fails or is interrupted."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from streamconv.basics.errors import StreamconvError

_Result = TypeVar("_Result")

_this_thread = threading.local()


def raise_if_stopping() -> None:
    """Long waits and loops call this, so that Ctrl-C does not have to sit them out."""
    stopping = getattr(_this_thread, "stopping", None)
    if stopping is not None and stopping.is_set():
        raise CancelledError


def _refused_by_the_system(what: str, limits: str) -> StreamconvError:
    return StreamconvError(
        f"the system refused this command {what}. Pass a lower --max-memory, which takes less memory and "
        f"fewer threads, or raise the limit ({limits}). A conversion keeps its finished shards"
    )


class _Pool(ThreadPoolExecutor):
    def submit(self, task: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError as error:  # A thread did not start, or the pool has been shut down.
            raise_if_stopping()
            limits = "ulimit -u, ulimit -v, or the container's number of processes"
            raise _refused_by_the_system("another thread", limits) from error


class Workers:
    """Leaving the `with` block cancels what has not run, and waits for what is running."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._pools: list[ThreadPoolExecutor] = []

    def pool(self, threads: int) -> ThreadPoolExecutor:
        pool = _Pool(threads, "streamconv", setattr, (_this_thread, "stopping", self._stopping))
        self._pools.append(pool)
        return pool

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._stopping.set()
        # One pool's task may be waiting on another's, so cancel everywhere before joining anywhere.
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools:
            pool.shutdown()
        if isinstance(error, MemoryError):
            refusal = _refused_by_the_system("more memory", "ulimit -v or ulimit -d")
            refusal.add("Under ulimit -v, also set MALLOC_ARENA_MAX=1, or each thread reserves 64 MiB")
            raise refusal from error
