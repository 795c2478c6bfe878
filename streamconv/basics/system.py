"""What the operating system says about memory and cores. Only Linux knows of containers and tmpfs."""

from __future__ import annotations

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamconv.basics.sizes import KIB

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60  # cgroup v1 writes a huge number where v2 writes "max".

process_is_ours = False  # The command line sets this. Otherwise another program has called us.


class ProcessMemory(NamedTuple):
    resident: int
    peak: int
    anonymous: int  # The resident memory that is not a mapped file.


def _numbers(path: Path) -> dict[bytes, int]:
    """The kernel's tables have a name and a number on each line."""
    return {name: int(value) for name, value in re.findall(rb"(?m)^(\w+):?\s+(\d+)", path.read_bytes())}


def allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def process_memory() -> ProcessMemory:
    if sys.platform == "linux":
        # Not getrusage: on Linux its peak starts at that of the process which launched us.
        status = _numbers(PROC / "self/status")
        return ProcessMemory(*(status.get(name, 0) * KIB for name in (b"VmRSS", b"VmHWM", b"RssAnon")))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)
    return ProcessMemory(peak, peak, peak)


def available_memory() -> int | None:
    with suppress(OSError, KeyError):
        return _numbers(PROC / "meminfo")[b"MemAvailable"] * KIB
    return None


class _CgroupVersion(NamedTuple):
    folder: str
    limit_files: tuple[str, ...]
    # The entries of memory.stat that the kernel cannot drop to make room, as it can the page cache.
    held: tuple[bytes, ...]


_VERSION_1 = _CgroupVersion("memory", ("memory.limit_in_bytes",), (b"total_rss", b"total_shmem"))
# Past memory.max a process is killed. Past memory.high it is slowed down, nearly to a halt.
_VERSION_2 = _CgroupVersion("", ("memory.max", "memory.high"), (b"anon", b"shmem"))


def _memory_cgroups() -> Iterator[tuple[Path, _CgroupVersion]]:
    """The folders of this process's cgroup and of those above it, whose limits all apply."""
    with suppress(OSError):
        for line in os.fsdecode((PROC / "self/cgroup").read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                version, own = _VERSION_1 if controllers else _VERSION_2, Path(group.lstrip("/"))
                for level in (own, *own.parents):
                    yield CGROUPS / version.folder / level, version


def container_room() -> int | None:
    """The tightest limit on this process, less what other processes and files on a tmpfs hold under it."""
    rooms = []
    for folder, version in _memory_cgroups():
        statistics = {}
        with suppress(OSError):
            statistics = _numbers(folder / "memory.stat")
        # Under v1 this is the only sign of a limit that is set above the folders that we can see, as on ECS.
        limits = [statistics.get(b"hierarchical_memory_limit", _NO_LIMIT)]
        for name in version.limit_files:
            with suppress(OSError, ValueError):  # With no limit there is no such file, or it says "max".
                limits.append(int((folder / name).read_text()))
        if min(limits) < _NO_LIMIT:
            held = sum(statistics.get(name, 0) for name in version.held)
            held_by_others = max(held - process_memory().anonymous, 0)
            rooms.append(max(min(limits) - held_by_others, 0))
    return min(rooms, default=None)


def _nearest_existing(path: str) -> Path:
    return next(folder for folder in (Path(path), *Path(path).absolute().parents) if folder.exists())


def file_system(path: str) -> str:
    """Its type, such as ext4 or fuse.gcsfuse. Empty if the system does not say."""
    with suppress(OSError):
        device = _nearest_existing(path).stat().st_dev
        mount = rb"(?m)^\d+ \d+ %d:%d .* - (\S+) " % (os.major(device), os.minor(device))
        if found := re.search(mount, (PROC / "self/mountinfo").read_bytes()):
            return os.fsdecode(found[1])
    return ""


def is_tmpfs(path: str) -> bool:
    return file_system(path) in ("tmpfs", "ramfs", "devtmpfs")
