"""Reading one version of a remote file, in explicit ranges, straight into the caller's buffer."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import aclosing

import numpy as np

from streamconv.errors import NotFoundError, SourceChangedError, safe_text
from streamconv.sizes import MIB
from streamconv.storage.interfaces import Array, File
from streamconv.storage.remote.failures import status_of
from streamconv.storage.remote.objects import remote_object
from streamconv.storage.remote.retries import call, run, with_retries

# Layers stacked on axis 1 scatter each layer's rows, which then take a request each.
_SCATTERED_REQUESTS = 8
# Their norms are columns of single values, and fetching the gaps is far cheaper than a request a value.
_SINGLE_VALUE = 8
_LONGEST_SPAN_WITH_GAPS = 1 * MIB
# The object is gone, no longer matches, or has shrunk.
_STATUSES_OF_CHANGE = (404, 412, 416)


class RemoteFile(File):
    is_remote = True
    read_memory = 16 * MIB  # Socket and TLS buffers, and chunks on their way to the caller.

    def __init__(self, location: str) -> None:
        self.location = location
        self.name = safe_text(location)
        self._object = remote_object(location)
        self._pinned = call(self.name, self._object.stat)
        self.size, self.version = self._pinned

    def read_rows(self, offset: int, stride: int, rows: Array) -> None:
        width = rows.shape[1]
        if stride == width or len(rows) == 1:
            run(self._fetch(offset, rows))
        elif width <= _SINGLE_VALUE:
            step = max(1, _LONGEST_SPAN_WITH_GAPS // stride)
            for first in range(0, len(rows), step):
                part = rows[first : first + step]
                span = self.read(offset + first * stride, (len(part) - 1) * stride + width)
                part[...] = np.ndarray(part.shape, np.uint8, span, strides=(stride, 1))
        else:
            run(self._fetch_scattered(offset, stride, rows))

    async def _fetch_scattered(self, offset: int, stride: int, rows: Array) -> None:
        async def fetch_each(indices: Iterator[int]) -> None:
            for index in indices:
                await self._fetch(offset + index * stride, rows[index : index + 1])

        shared = iter(range(len(rows)))
        tasks = [asyncio.ensure_future(fetch_each(shared)) for _ in range(_SCATTERED_REQUESTS)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _fetch(self, offset: int, rows: Array) -> None:
        """Fill `rows` from one range. A retry goes on from the byte where the last reply stopped."""
        filled = 0

        async def attempt() -> None:
            nonlocal filled
            try:
                async with aclosing(
                    self._object.stream(offset + filled, offset + rows.size, self._pinned)
                ) as reply:
                    async for chunk in reply:
                        wanted = rows.size - filled
                        filled += _copy_into(rows, filled, memoryview(chunk)[:wanted])
                        if len(chunk) > wanted:
                            break
            except Exception as error:
                if status_of(error) in _STATUSES_OF_CHANGE:
                    raise SourceChangedError.of(self.name) from None
                if filled < rows.size:
                    raise
            if filled < rows.size:
                raise ConnectionError(0, "its replies stop short")

        await with_retries(self.name, attempt, lambda: filled)

    def check_unchanged(self) -> None:
        try:
            if call(self.name, self._object.stat) == self._pinned:
                return
        except NotFoundError:
            pass
        raise SourceChangedError.of(self.name)

    def close(self) -> None:
        """The connections belong to fsspec's shared session."""


def _copy_into(rows: Array, position: int, chunk: memoryview) -> int:
    """The rows need not be adjacent in memory. Returns the chunk's length."""
    left = np.frombuffer(chunk, np.uint8)
    row, column = divmod(position, rows.shape[1])
    while left.size:
        count = min(left.size, rows.shape[1] - column)
        rows[row, column : column + count] = left[:count]
        left, row, column = left[count:], row + 1, 0
    return len(chunk)
