"""The weights as float32, a band of rows at a time, read ahead of the threads that multiply by them.

The order in which a pass needs its weights is known beforehand. So while the lanes work on some bands, as
many readers fetch and widen the next ones, which may be of the next matrix. A lane waits only for a reader,
and a reader only for storage.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from streamconv.basics.arrays import READ_MARGIN, Array, allocate, round_up, split
from streamconv.basics.dtypes import DType, to_float
from streamconv.basics.workers import Workers
from streamconv.formats.views import View

_Result = TypeVar("_Result")

# A product copies both its operands before it multiplies them. With this many rows or tokens, that is
# a negligible part of its time.
MOST_ROWS = 1024
LEAST_BAND_VALUES, MOST_BAND_VALUES = 2**18, 2**22
_BANDS_PER_LANE = 2  # One is multiplied while the next is read.
_VALUES_PER_RESULT = 4  # A band has room for a quarter as many results as it has values.
# What a lane takes for each value of a band: its bands and their results, and a strip of 16-bit values.
LANE_BYTES_PER_VALUE = _BANDS_PER_LANE * (4 + 4 // _VALUES_PER_RESULT) + 2


class Band(NamedTuple):
    rows: slice
    values: Array
    results: Array  # Flat room for its product with a block of tokens.


class Scratch(threading.local):
    """Each thread that touches this gets its own bytes."""

    def __init__(self, size: int) -> None:
        self.bytes = allocate(size + READ_MARGIN)


def _quietly(work: Callable[..., _Result], *arguments: object) -> _Result:
    """numpy's warnings are set for each thread. A model that overflows is reported once, at the end."""
    with np.errstate(all="ignore"):
        return work(*arguments)


class Bands:
    def __init__(
        self,
        workers: Workers,
        lanes: int,
        band_values: int,
        block_tokens: int,
        order: Iterable[View],
        advance: Callable[[int], None],
    ) -> None:
        """`map` must be given the views of `order`, in that order. `advance` is told of the bytes done."""
        self._lanes, self.readers, self._advance = workers.pool(lanes), workers.pool(lanes), advance
        self._lane_count, self._band_values = lanes, band_values
        self._most_rows = min(MOST_ROWS, band_values // _VALUES_PER_RESULT // block_tokens)
        self._strip = Scratch(2 * band_values)
        self._unread = ((view, rows) for view in order for rows in self._cut(view))
        self._ahead: deque[tuple[View, Array, Future[Band]]] = deque()
        for _ in range(_BANDS_PER_LANE * lanes):
            self._read_next(allocate(4 * (band_values + band_values // _VALUES_PER_RESULT)).view(np.float32))

    def map(self, view: View, work: Callable[[Band], _Result]) -> Iterator[_Result]:
        """The lanes do `work` on each band. A band lasts until the result after its own is asked for."""
        running: deque[tuple[Array, Future[_Result]]] = deque()
        cut = self._cut(view)
        for done, rows in enumerate(cut):
            while self._ahead and done + len(running) < len(cut):
                expected, buffer, reading = self._ahead.popleft()
                assert expected is view
                task = self._lanes.submit(_quietly, lambda read: work(read.result()), reading)
                running.append((buffer, task))
            buffer, task = running.popleft()
            yield task.result()
            self._read_next(buffer)
            self._advance(len(rows) * view.row_bytes)

    def on_lanes(self, work: Callable[..., None], *arguments: Iterable[object]) -> None:
        """Other work for the lanes, with its arguments given as to the built-in `map`."""
        list(self._lanes.map(partial(_quietly, work), *arguments))

    def _cut(self, view: View) -> list[range]:
        count = -(-view.rows // min(self._most_rows, self._band_values // view.columns))
        if view.rows * view.columns > LEAST_BAND_VALUES:  # The lanes get equal shares, to end together.
            count = round_up(count, self._lane_count)
        return split(view.rows, -(-view.rows // count))

    def _read_next(self, buffer: Array) -> None:
        if following := next(self._unread, None):
            view, rows = following
            self._ahead.append((view, buffer, self.readers.submit(_quietly, self._read, view, rows, buffer)))

    def _read(self, view: View, rows: range, buffer: Array) -> Band:
        values = buffer[: len(rows) * view.columns].reshape(len(rows), -1)
        for first, strip in view.part(rows).strips(self._strip.bytes):
            place = values[first : first + len(strip)]
            if view.dtype is DType.BF16:  # As `to_float` does, but in one pass.
                np.left_shift(strip, 16, out=place.view(np.uint32), dtype=np.uint32)
            else:
                place[...] = to_float(strip, view.dtype)
        return Band(slice(rows.start, rows.stop), values, buffer[self._band_values :])
