"""An open local file whose bytes go past the page cache, which a container counts as memory.

Whole disk blocks are read and written directly. The ends of an unaligned write go through the cache,
as does everything on a file system without direct I/O, and those pages are soon given back.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
import sys
import threading
from contextlib import suppress

from streamconv.basics.arrays import ALIGNMENT, Array, round_up
from streamconv.basics.sizes import KIB

_CACHED_AT_ONCE = 256 * KIB
_AT_FDCWD, _STATX_DIOALIGN = -100, 0x2000
_statx = getattr(ctypes.CDLL(None), "statx", None)


def sync_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS fsync stops at the drive's cache. Not every file system there can go further.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _open_direct(path: str, flags: int) -> int | None:
    """None where the system or the file system has no direct I/O."""
    if not hasattr(os, "O_DIRECT") or _ignores_direct_io(path):
        return None
    try:
        return os.open(path, flags | os.O_DIRECT)
    except OSError:
        return None


def _ignores_direct_io(path: str) -> bool:
    """ext4 with data=journal accepts O_DIRECT and caches all the same. Since Linux 6.1, statx says so."""
    status = ctypes.create_string_buffer(256)
    if not _statx or _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_DIOALIGN, status):
        return False
    answered, alignment = struct.unpack_from("I152xI", status)  # stx_mask and stx_dio_offset_align.
    return bool(answered & _STATX_DIOALIGN) and not alignment


class DiskFile:
    def __init__(self, path: str, flags: int) -> None:
        self.syncs_early = False  # Keeps unwritten pages few, at a cost in speed.
        self._unsynced, self._cached_writes = 0, threading.Lock()
        reads_only = flags == os.O_RDONLY
        # Reads are always of whole blocks, so a file that is only read needs no second descriptor.
        self._direct = _open_direct(path, flags) if reads_only else None
        if self._direct is not None:
            self.descriptor, self._open_descriptors = self._direct, [self._direct]
            return
        self.descriptor = os.open(path, flags, 0o666)
        self._direct = None if reads_only else _open_direct(path, flags & ~(os.O_CREAT | os.O_EXCL))
        self._open_descriptors = [each for each in (self.descriptor, self._direct) if each is not None]
        if hasattr(fcntl, "F_NOCACHE"):  # The nearest thing on macOS.
            with suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)
        self._advise("POSIX_FADV_RANDOM")  # No read-ahead.

    def _advise(self, advice: str, offset: int = 0, length: int = 0) -> None:
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self.descriptor, offset, length, getattr(os, advice))

    def _give_up_direct(self, error: OSError) -> None:
        if error.errno != errno.EINVAL:
            raise error
        # This file system wants another alignment.
        if self._direct == self.descriptor:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, 0)  # Clears O_DIRECT.
            self._advise("POSIX_FADV_RANDOM")
        self._direct = None

    def reserve(self, size: int) -> None:
        """With its blocks allotted beforehand, a file takes several direct writes at once."""
        os.ftruncate(self.descriptor, size)
        if sys.platform == "linux":
            # Not os.posix_fallocate: where the file system cannot do this, that writes every block.
            ctypes.CDLL(None).fallocate(self.descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        """As `File.read_span`, but the result is shorter if the file ends."""
        skipped = offset % ALIGNMENT
        start, end, filled = offset - skipped, skipped + length, 0
        while filled < end:
            direct = self._direct
            if direct is not None:
                # After a read that ended inside a block, this is refused, or finds the end of the file.
                try:
                    count = os.preadv(direct, [buffer[filled : round_up(end)].data], start + filled)
                except OSError as error:
                    self._give_up_direct(error)
                    continue
            else:
                part = buffer[filled : min(filled + _CACHED_AT_ONCE, round_up(end))]
                count = os.preadv(self.descriptor, [part.data], start + filled)
                self._advise("POSIX_FADV_DONTNEED", start + filled, len(part))
            if not count:
                break
            filled += count
        return buffer[skipped : min(filled, end)]

    def write(self, offset: int, data: Array, spare: Array | None = None) -> None:
        """Write flat bytes. `spare` is an aligned buffer, for data that is not aligned as its place is."""
        while data.size:
            direct, blocks = self._direct, data[: data.size - data.size % ALIGNMENT]
            is_aligned = data.ctypes.data % ALIGNMENT == 0
            if offset % ALIGNMENT:
                count = self._write_cached(offset, data[: -offset % ALIGNMENT])
            elif direct is None or not blocks.size or (not is_aligned and spare is None):
                count = self._write_cached(offset, data[:_CACHED_AT_ONCE])
            else:
                if not is_aligned and spare is not None:
                    blocks = spare[: blocks.size]
                    blocks[...] = data[: blocks.size]
                try:
                    count = os.pwrite(direct, blocks.data, offset)
                except OSError as error:
                    self._give_up_direct(error)
                    continue
            data, offset = data[count:], offset + count

    def _write_cached(self, offset: int, data: Array) -> int:
        with self._cached_writes:
            count = os.pwrite(self.descriptor, data.data, offset)
            self._unsynced += round_up(count)
            if self.syncs_early and self._unsynced >= _CACHED_AT_ONCE:
                self.sync()
        return count

    def sync(self) -> None:
        self._unsynced = 0
        sync_to_disk(self.descriptor)
        self._advise("POSIX_FADV_DONTNEED")

    def close(self) -> None:
        while self._open_descriptors:
            os.close(self._open_descriptors.pop())
