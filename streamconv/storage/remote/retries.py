"""Running requests on fsspec's event loop, with retries, until they succeed, fail or are stopped.

Every request goes through `with_retries`, which also gives up on one that has fallen silent. The
libraries' own time-outs would not do: they start only once a request has been sent in full, so they never
notice an upload that stalls.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from streamconv.basics import progress
from streamconv.basics.errors import StreamconvError
from streamconv.basics.memory import return_freed_memory
from streamconv.basics.workers import Workers, raise_if_stopping
from streamconv.storage.connections import Connections
from streamconv.storage.remote.failures import Refusal, explain, in_brief, is_transient, pause_asked_for

T = TypeVar("T")

# How long a request may go without a byte sent or received.
SILENCE_SECONDS = 30.0
# The same for one that has the service copy or join gigabytes, during which it may say nothing.
COPY_SILENCE_SECONDS = 900.0
# Failures in a row, with nothing received in between. The pauses outlast the two minutes for which
# google-cloud-storage goes on.
MOST_ATTEMPTS = 11
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
# Attempts that end in silence are long, so the count alone would allow too long a wait.
PATIENCE_SECONDS = 180.0
LONGEST_ASKED_PAUSE = 600.0  # The Hub counts requests in windows of five minutes.
_TIDY_SECONDS = 2.0
_TRIM_SECONDS = 0.1


def _results(futures: Sequence[Future[T]]) -> list[T]:
    """Raises at the first failure, or as soon as this thread is told to stop."""
    waiting = set(futures)
    while waiting:
        done, waiting = wait(waiting, timeout=0.1, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
        if waiting:
            raise_if_stopping()
    return [future.result() for future in futures]


def side_by_side(requests: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Start the requests together, and wait for them from any thread. If one fails, all are cancelled."""
    futures = [asyncio.run_coroutine_threadsafe(request, get_loop()) for request in requests]
    try:
        return _results(futures)
    finally:
        for future in futures:
            future.cancel()
        # Socket reads of every size leave gaps in the heap, which add up to tens of MiB in a long transfer.
        return_freed_memory(at_most_every=_TRIM_SECONDS)


def in_parallel(tasks: Iterable[Callable[[], T]], connections: Connections) -> list[T]:
    """For tasks that each make several requests, or read the disk. The results are in the tasks' order."""

    def with_a_connection(task: Callable[[], T]) -> T:
        with connections.take_one():
            return task()

    with Workers() as workers:
        pool = workers.pool(connections.count)
        return _results([pool.submit(with_a_connection, task) for task in tasks])


def try_briefly(request: Coroutine[Any, Any, object]) -> None:
    """For tidying up after a failure or Ctrl-C, which must neither hide that nor keep the user waiting."""
    future = asyncio.run_coroutine_threadsafe(request, get_loop())
    with suppress(Exception):
        future.result(_TIDY_SECONDS)
    future.cancel()


async def _unless_silent(request: Awaitable[T], moved: Callable[[], int], seconds: float) -> T:
    task = asyncio.ensure_future(request)
    seen, since = moved(), time.monotonic()
    try:
        while not task.done():
            if moved() != seen:
                seen, since = moved(), time.monotonic()
            elif time.monotonic() - since > seconds:
                raise TimeoutError(0, f"no answer for {seconds:g} seconds")
            await asyncio.wait([task], timeout=seconds / 10)
        return task.result()
    finally:
        task.cancel()


def _nothing_moved() -> int:
    return 0


async def with_retries(
    name: str,
    attempt: Callable[[], Awaitable[T]],
    moved: Callable[[], int] = _nothing_moved,
    silence: float | None = None,
) -> T:
    """`moved` says how many bytes have been moved. A request without it has `silence` seconds in all.

    When an attempt fails, but got further than all earlier ones, the count of failures starts anew. So a long
    transfer survives any number of dropped connections, as long as it advances.
    """
    failures, failing_since, reached = 0, 0.0, moved()
    while True:
        try:
            return await _unless_silent(attempt(), moved, silence or SILENCE_SECONDS)
        except StreamconvError:
            raise
        except Exception as error:
            if not is_transient(error):
                raise explain(error, name) from None
            if moved() > reached:
                failures, reached = 0, moved()
                if not isinstance(error, Refusal):
                    continue
            if not failures:
                failing_since = time.monotonic()
            failures += 1
            if failures >= MOST_ATTEMPTS or time.monotonic() - failing_since >= PATIENCE_SECONDS:
                raise explain(error, name) from None
            progress.watcher.retrying(name, in_brief(error))
            pause = FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.75, 1)
            asked = min(pause_asked_for(error), LONGEST_ASKED_PAUSE)
        failing_since += asked  # Waiting as told does not use up our patience.
        await asyncio.sleep(max(min(pause, LONGEST_PAUSE), asked))


def call(
    name: str,
    attempt: Callable[[], Awaitable[T]],
    moved: Callable[[], int] = _nothing_moved,
    silence: float | None = None,
) -> T:
    """`with_retries`, from any thread but the event loop's."""
    return side_by_side([with_retries(name, attempt, moved, silence)])[0]
