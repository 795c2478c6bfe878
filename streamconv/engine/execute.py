"""The pipeline that writes shards.

Four stages overlap, across tensors and shards: one thread loads the source into the page cache, a
pool fills one block in strips, one thread writes the other block, and one syncs or uploads the
last shard.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamconv.engine.blocks import Buffers, cut_into_blocks, cut_into_strips
from streamconv.engine.inputs import Inputs
from streamconv.engine.pages import allocate
from streamconv.engine.read_ahead import ReadAhead, release
from streamconv.engine.strips import StripConverter
from streamconv.formats.safetensors_file import check_with_library
from streamconv.plan import Shard, Tensor
from streamconv.sizes import KIB
from streamconv.storage import Array, Folder
from streamconv.storage.output_file import OutputFile
from streamconv.workers import Workers, raise_if_stopping

MOST_OPEN_SHARDS = 2
# A norm gets memory of its own. Were it to take a turn at the two buffers, the pipeline would drain.
_SMALL_BLOCK = 64 * KIB
_ROWS_PER_WRITE_BATCH = 4096


@dataclass(frozen=True)
class Execution:
    """How to write shards, and where in the output folder each one goes."""

    paths: dict[str, str]
    buffers: Buffers
    allow_nonfinite: bool


def write_shards(
    shards: Sequence[Shard], inputs: Inputs, folder: Folder, how: Execution, advance: Callable[[int], None]
) -> None:
    """`advance` is called on this thread with each count of tensor bytes written."""
    with ExitStack() as open_files, Workers() as workers:
        pipeline = _Pipeline(workers, shards, inputs, how, advance)
        finisher = workers.pool(1)
        finishing: deque[Future[None]] = deque()
        for shard in shards:
            while finishing and (len(finishing) == MOST_OPEN_SHARDS or finishing[0].done()):
                finishing.popleft().result()
            file = open_files.enter_context(folder.create(how.paths[shard.name], shard.size))
            file.write(0, shard.header)
            writes = [write for placed in shard.placed() for write in pipeline.submit_tensor(file, *placed)]
            finishing.append(finisher.submit(_finish, shard, file, writes, inputs))
        pipeline.drain()
        for finished in finishing:
            finished.result()


def _finish(shard: Shard, file: OutputFile, writes: Sequence[Future[Any]], inputs: Inputs) -> None:
    for write in writes:
        write.result()
    check_with_library(file.path, [tensor.entry for tensor in shard.tensors])
    inputs.check_unchanged()
    file.finish()
    file.close()


class _Pipeline:
    def __init__(
        self,
        workers: Workers,
        shards: Sequence[Shard],
        inputs: Inputs,
        how: Execution,
        advance: Callable[[int], None],
    ) -> None:
        self._buffers = how.buffers
        self._advance = advance
        self._strips = StripConverter(inputs, how.buffers.strip_bytes, how.allow_nonfinite)
        self._fillers = workers.pool(how.buffers.threads)
        self._writer = workers.pool(1)
        self._free = [allocate(how.buffers.block_bytes) for _ in range(2)]
        self._writing: deque[tuple[Future[int], Array | None]] = deque()
        spans = (
            inputs.extents(tensor, rows)
            for shard in shards
            for tensor in shard.tensors
            for rows in cut_into_blocks(tensor, how.buffers)[0]
        )
        self._read_ahead = ReadAhead(workers, spans)

    def submit_tensor(self, file: OutputFile, tensor: Tensor, offset: int) -> list[Future[Any]]:
        row_bands, column_bands = cut_into_blocks(tensor, self._buffers)
        writes = []
        for rows in row_bands:
            span = self._read_ahead.next_span()
            writes += [self._submit_block(file, tensor, offset, rows, columns) for columns in column_bands]
            self._writer.submit(release, span)
        return [*writes, self._writer.submit(file.start_write_back)]

    def _submit_block(
        self, file: OutputFile, tensor: Tensor, offset: int, rows: range, columns: range
    ) -> Future[int]:
        dtype = tensor.entry.dtype
        size = len(rows) * len(columns) * dtype.itemsize
        while self._writing and (self._writing[0][0].done() or (size > _SMALL_BLOCK and not self._free)):
            self._await_oldest_write()
        buffer = self._free.pop() if size > _SMALL_BLOCK else None
        values = (np.empty(size, np.uint8) if buffer is None else buffer[:size]).view(dtype.bits)

        if tensor.transposed:
            block, width = values.reshape(len(columns), len(rows)), tensor.source.rows
            first = columns.start * width + rows.start
        else:
            block, width = values.reshape(len(rows), len(columns)), tensor.source.columns
            first = rows.start * width
        fills = []
        for strip in cut_into_strips(tensor, rows, columns, self._buffers):
            part = slice(strip.start - rows.start, strip.stop - rows.start)
            out = block[:, part] if tensor.transposed else block[part]
            fills.append(self._fillers.submit(self._strips.convert, tensor, strip, columns, out))
        write = self._writer.submit(
            _write_block, file, offset + first * dtype.itemsize, width * dtype.itemsize, block, fills
        )
        self._writing.append((write, buffer))
        return write

    def _await_oldest_write(self) -> None:
        write, buffer = self._writing.popleft()
        self._advance(write.result())
        if buffer is not None:
            self._free.append(buffer)

    def drain(self) -> None:
        while self._writing:
            self._await_oldest_write()


def _write_block(
    file: OutputFile, offset: int, stride: int, block: Array, fills: Sequence[Future[None]]
) -> int:
    for fill in fills:
        fill.result()
    rows = block.view(np.uint8)
    for first in range(0, len(rows), _ROWS_PER_WRITE_BATCH):
        raise_if_stopping()
        file.write_rows(offset + first * stride, stride, rows[first : first + _ROWS_PER_WRITE_BATCH])
    return rows.size
