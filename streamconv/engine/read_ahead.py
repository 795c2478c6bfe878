"""Keeps the disk loading what comes next while the cores work on what has arrived."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from streamconv.formats.matrix import Extent
from streamconv.sizes import MIB
from streamconv.storage import File
from streamconv.workers import Workers

# Two of a 65B model's feed-forward matrices, so that a large tensor after a small one is ready in time.
_WINDOW = 700 * MIB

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
        self._spans = iter(spans)
        self._loading: deque[tuple[Span, Future[None]]] = deque()

    def next_span(self) -> Span:
        """Wait until the next span is in the page cache, and return it."""
        while sum(_size(span) for span, _ in list(self._loading)[1:]) < _WINDOW and len(self._loading) < 16:
            span = next(self._spans, None)
            if span is None:
                break
            self._loading.append((span, self._pool.submit(_prefetch, span)))
        span, loaded = self._loading.popleft()
        loaded.result()
        return span
