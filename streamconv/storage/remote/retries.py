"""Running requests on fsspec's event loop, with retries, until they succeed, fail or are stopped."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from streamconv.errors import StreamconvError
from streamconv.memory import return_freed_memory
from streamconv.storage.remote.failures import explain, is_transient, pause_asked_for
from streamconv.workers import raise_if_stopping

T = TypeVar("T")

# Failures in a row, with nothing received in between. The pauses add up to about a minute.
MOST_ATTEMPTS = 8
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
# The storage libraries retry too, so the count alone would not bound the wait.
PATIENCE_SECONDS = 180.0
LONGEST_ASKED_PAUSE = 600.0  # The Hub counts requests in windows of five minutes.
_TRIM_SECONDS = 0.1


def run(request: Coroutine[Any, Any, T]) -> T:
    """Wait for a coroutine from any thread, and cancel it if that thread is told to stop."""
    future = asyncio.run_coroutine_threadsafe(request, get_loop())
    try:
        while not wait([future], timeout=0.1).done:
            raise_if_stopping()
        return future.result()
    finally:
        future.cancel()
        # Socket reads of every size leave gaps in the heap, which add up to tens of MiB in a long transfer.
        return_freed_memory(at_most_every=_TRIM_SECONDS)


async def with_retries(
    name: str, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int
) -> T:
    """An attempt after which `progress` has grown does not count as a failure."""
    failures, since, reached = 0, time.monotonic(), progress()
    while True:
        try:
            return await attempt()
        except StreamconvError:
            raise
        except Exception as error:
            if not is_transient(error):
                raise explain(error, name) from None
            if progress() > reached:
                failures, since, reached = 0, time.monotonic(), progress()
                continue
            failures += 1
            if failures >= MOST_ATTEMPTS or time.monotonic() - since > PATIENCE_SECONDS:
                raise explain(error, name) from None
            pause = FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.75, 1)
            asked = min(pause_asked_for(error), LONGEST_ASKED_PAUSE)
        since += asked  # Waiting as told does not use up our patience.
        await asyncio.sleep(max(min(pause, LONGEST_PAUSE), asked))


def call(name: str, attempt: Callable[[], Awaitable[T]]) -> T:
    return run(with_retries(name, attempt))
