"""Fetching a remote source before the lanes ask for it.

The lanes stop between tensors and while they compute, and connections that waited for them would be idle half
of the time. But the schedule says which bytes will be read, and in what order. So the source is cut into
chunks, of which the next few are always on their way. A chunk's buffer passes to another once all that was
expected of it has been read. Whatever a lane does not find here, it fetches itself.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from streamconv.basics.arrays import Array, allocate
from streamconv.basics.workers import Workers
from streamconv.engine.schedule import Schedule
from streamconv.formats.views import View, locate
from streamconv.storage.connections import LONGEST_RANGE
from streamconv.storage.remote.file import RemoteFile

_Key = tuple[RemoteFile, int]  # With the number of a chunk in that file.


@dataclass(slots=True)
class _Chunk:
    start: int
    stop: int
    unread: int = 0


@contextmanager
def reading_ahead(schedule: Schedule, workers: Workers) -> Iterator[None]:
    chunks = _chunks_in_order(schedule) if schedule.lanes.chunks_ahead else {}
    files = {file for file, _ in chunks} if len(chunks) > 1 else set()
    if files:
        window = _Window(chunks, schedule.lanes.chunks_ahead, workers)
    try:
        for file in files:
            file.read_ahead = partial(window.read, file)
        yield
    finally:
        for file in files:
            file.read_ahead = None


def _views_in_order(schedule: Schedule) -> Iterator[View]:
    for job in schedule.jobs:
        yield from (spill.view for spill in job.spills)
        for member, (_, tensor) in enumerate(job.members):
            yield from (term.view for n, term in enumerate(tensor.terms) if (member, n) not in job.spilled)


def _cut(offset: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Each chunk that these bytes touch: its number, and where its share of them starts and stops."""
    for number in range(offset // LONGEST_RANGE, -(-(offset + length) // LONGEST_RANGE)):
        yield number, max(offset, number * LONGEST_RANGE), min(offset + length, (number + 1) * LONGEST_RANGE)


def _chunks_in_order(schedule: Schedule) -> dict[_Key, _Chunk]:
    chunks: dict[_Key, _Chunk] = {}
    # A view that is read twice counts once, or its chunks would hold their buffers in between.
    for view in dict.fromkeys(_views_in_order(schedule)):
        if isinstance(view.file, RemoteFile) and (view.rows == 1 or view.step == view.columns):
            for extent in locate(view.extents, view.first * view.dtype.itemsize, view.rows * view.row_bytes):
                for number, start, stop in _cut(*extent):
                    chunk = chunks.setdefault((view.file, number), _Chunk(start, stop))
                    chunk.start, chunk.stop = min(chunk.start, start), max(chunk.stop, stop)
                    chunk.unread += stop - start
    return chunks


class _Window:
    def __init__(self, chunks: dict[_Key, _Chunk], count: int, workers: Workers) -> None:
        self._waiting, self._order = chunks, iter(list(chunks))
        self._started: dict[_Key, tuple[_Chunk, Array, Future[None]]] = {}
        self._pool, self._lock = workers.pool(count), threading.Lock()
        for buffer in allocate(count * LONGEST_RANGE).reshape(count, -1):
            self._start_next(buffer)

    def _start_next(self, buffer: Array) -> None:
        if key := next((key for key in self._order if key in self._waiting), None):
            chunk = self._waiting.pop(key)
            fetching = self._pool.submit(key[0].fetch, chunk.start, buffer[: chunk.stop - chunk.start], 1)
            self._started[key] = chunk, buffer, fetching

    def read(self, file: RemoteFile, offset: int, out: Array) -> None:
        missing: list[range] = []
        for number, start, stop in _cut(offset, out.size):
            if not self._take((file, number), start, out[start - offset : stop - offset]):
                follows = missing and missing[-1].stop == start
                missing.append(range(missing.pop().start if follows else start, stop))
        for span in missing:
            file.fetch(span.start, out[span.start - offset : span.stop - offset])

    def _take(self, key: _Key, start: int, out: Array) -> bool:
        with self._lock:
            self._waiting.pop(key, None)  # The lanes have overtaken us, and no byte should be fetched twice.
            started = self._started.get(key)
        if not started:
            return False
        chunk, buffer, fetching = started
        fetching.result()
        with self._lock:  # So that the buffer does not pass to another chunk during the copy.
            if key not in self._started or start < chunk.start or start + out.size > chunk.stop:
                return False
            out[:] = buffer[start - chunk.start :][: out.size]
            chunk.unread -= out.size
            if chunk.unread <= 0:
                del self._started[key]
                self._start_next(buffer)
        return True
