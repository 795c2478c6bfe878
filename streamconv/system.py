"""What the operating system says about memory and cores. Only Linux knows of containers and tmpfs."""

from __future__ import annotations

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamconv.sizes import KIB

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60  # cgroup v1 writes a huge number where v2 writes "max".


class ProcessMemory(NamedTuple):
    resident: int
    peak: int
    anonymous: int


def _numbers(path: Path) -> dict[bytes, int]:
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


def container_room() -> int | None:
    """The tightest limit on this process's cgroups, less what other processes and tmpfs files hold there."""
    rooms = []
    with suppress(OSError):
        groups = (PROC / "self/cgroup").read_bytes()
        for version_1, group in re.findall(rb"(?m)^\d+:([\w,]*\bmemory\b[\w,]*)?:/(.*)", groups):
            root, limit_file, pinned = (
                (CGROUPS / "memory", "memory.limit_in_bytes", (b"total_rss", b"total_shmem"))
                if version_1
                else (CGROUPS, "memory.max", (b"anon", b"shmem"))
            )
            own = Path(os.fsdecode(group))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # A level with no limit has no file, or says "max".
                    rooms.append(int((root / level / limit_file).read_text()))
                    used = _numbers(root / level / "memory.stat")
                    rooms[-1] -= max(
                        sum(used.get(name, 0) for name in pinned) - process_memory().anonymous, 0
                    )
    return min((max(room, 0) for room in rooms if room < _NO_LIMIT), default=None)


def nearest_existing(path: str) -> Path:
    return next(folder for folder in (Path(path), *Path(path).absolute().parents) if folder.exists())


def is_tmpfs(path: str) -> bool:
    with suppress(OSError):
        device = nearest_existing(path).stat().st_dev
        mount = rb"(?m)^\d+ \d+ %d:%d .* - (tmpfs|ramfs|devtmpfs) " % (os.major(device), os.minor(device))
        return bool(re.search(mount, (PROC / "self/mountinfo").read_bytes()))
    return False
