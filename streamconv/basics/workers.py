"""Thread pools that stop together, promptly, when their owner fails or is interrupted."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from streamconv.basics.errors import StreamconvError
from streamconv.basics.memory import return_freed_memory

_Result = TypeVar("_Result")

_this_thread = threading.local()
_THREAD_LIMITS = "ulimit -u, ulimit -v, or the container's number of processes"
_GLANCE_SECONDS = 0.1  # How often a thread that waits looks whether it should stop.


def raise_if_stopping() -> None:
    """Long waits and loops call this, so that Ctrl-C does not have to sit them out."""
    stopping = getattr(_this_thread, "stopping", None)
    if stopping is not None and stopping.is_set():
        raise CancelledError


def pause(seconds: float) -> None:
    getattr(_this_thread, "stopping", threading.Event()).wait(seconds)
    raise_if_stopping()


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
            raise _refused_by_the_system("another thread", _THREAD_LIMITS) from error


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


def abandonable(
    task: Callable[[], _Result], silence: float = math.inf, position: Callable[[], int] = lambda: 0
) -> _Result:
    """Run a call that cannot be interrupted, such as a request, on a thread that nobody has to wait for.

    It is left behind, and told to stop, once the calling thread has to stop, or `position` has not changed
    for `silence` seconds.
    """
    stopping, outcome = threading.Event(), Future[_Result]()

    def run() -> None:
        _this_thread.stopping = stopping
        try:
            outcome.set_result(task())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="streamconv-request", daemon=True).start()
    except RuntimeError as error:
        raise _refused_by_the_system("another thread", _THREAD_LIMITS) from error
    try:
        seen, since = position(), time.monotonic()
        while not wait([outcome], _GLANCE_SECONDS).done:
            raise_if_stopping()
            if position() != seen:
                seen, since = position(), time.monotonic()
            elif time.monotonic() - since > silence:
                raise TimeoutError(f"no answer for {silence:g} seconds")
        return outcome.result()
    finally:
        stopping.set()
        return_freed_memory(at_most_every=_GLANCE_SECONDS)  # Clients leave buffers in each thread's heap.


def side_by_side(tasks: Sequence[Callable[[], _Result]], threads: int) -> list[_Result]:
    """The results, in the tasks' order. At the first failure, the other tasks are abandoned."""
    with Workers() as workers:
        pool = workers.pool(threads)
        futures = [pool.submit(abandonable, task) for task in tasks]
        waiting = set(futures)
        while waiting:
            raise_if_stopping()
            done, waiting = wait(waiting, _GLANCE_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
        return [future.result() for future in futures]
