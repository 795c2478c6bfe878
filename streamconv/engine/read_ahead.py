"""Keeps the disk loading what comes next while the cores work on what has arrived."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from streamconv.formats.matrix import Extent
from streamconv.memory import DEFAULT_MAX_MEMORY
from streamconv.sizes import MIB
from streamconv.storage import File, page_cache
from streamconv.workers import Workers

# Two of a 65B model's feed-forward matrices, so that a large tensor after a small one is ready in time.
_WINDOW = 700 * MIB
_MOST_SPANS = 16

Span = Sequence[tuple[File, Extent]]


def _size(span: Span) -> int:
    return sum(extent.length for _, extent in span)


def _prefetch(span: Span) -> None:
    for file, extent in span:
        file.prefetch(*extent)


def release(span: Span) -> None:
    """Reusing the same few pages of cache is faster than filling all memory, and kinder to the machine."""
    for file, extent in span:
        file.release(*extent)


class ReadAhead:
    def __init__(self, workers: Workers, spans: Iterable[Span]) -> None:
        self._pool = workers.pool(1)
        self._waiting = deque(spans)
        self._loading: deque[tuple[Span, Future[None]]] = deque()
        # Loading more than the cache can hold would evict bytes before they are used.
        self._room = max(page_cache.room() - DEFAULT_MAX_MEMORY, 0) * 3 // 4

    def next_span(self) -> Span:
        """Wait until the next span is in the page cache, if it fits there, and return it."""
        while self._waiting and (not self._loading or self._can_load(self._waiting[0])):
            span = self._waiting.popleft()
            self._loading.append(
                (span, self._pool.submit(_prefetch, span if _size(span) <= self._room else ()))
            )
        span, loaded = self._loading.popleft()
        loaded.result()
        return span

    def _can_load(self, span: Span) -> bool:
        sizes = [_size(loading) for loading, _ in self._loading]
        return (
            len(sizes) < _MOST_SPANS and sum(sizes[1:]) < _WINDOW and sum(sizes) + _size(span) <= self._room
        )
