"""Timing whole processes from a cold cache to synced output, with their memory as a container counts it.

Memory is measured from outside: the process's resident pages, plus the cached pages of every file under the
benchmark's folder and of every nameless file that the process holds open. Linux 6.5 or later.
"""

from __future__ import annotations

import argparse
import compileall
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

MIB = 2**20
STREAMCONV = [sys.executable, "-m", "streamconv"]

_PAGE = os.sysconf("SC_PAGE_SIZE")
_CACHESTAT = 451
_LIBC = ctypes.CDLL(None, use_errno=True)
# A child's peak memory starts at its parent's, so the parent is a fresh, small Python.
_LAUNCHER = """
import os, sys, time
started = time.monotonic()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
print(child, flush=True)
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
io = dict(line.split(": ") for line in open(f"/proc/{child}/io"))
_, status, usage = os.wait4(child, 0)
os.sync()
print(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
print(int(io["syscr"]) + int(io["syscw"]), int(io["rchar"]), int(io["wchar"]))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_resident: int
    peak_cached: int
    calls: int  # That read or write.
    bytes_read: int
    bytes_written: int

    @property
    def peak_bytes(self) -> int:
        """The two peaks need not coincide, so this errs on the high side."""
        return self.peak_resident + self.peak_cached


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--folder", default=tempfile.gettempdir(), help="where the large files go, until the end"
    )
    result.add_argument("--tiny", action="store_true", help="only try the benchmark out, on tiny models")
    return result


@contextmanager
def scratch(folder: str) -> Iterator[Path]:
    # As pip does on installing. Under PYTHONDONTWRITEBYTECODE, every timed run would compile the package.
    compileall.compile_dir(Path(__file__).parent.parent / "streamconv", quiet=1)
    with tempfile.TemporaryDirectory(prefix="streamconv-benchmark-", dir=folder) as path:
        yield Path(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def make_cold(folder: Path, pause: float = 2) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(pause)  # The disk may still be discarding the last run's output.


def cached_bytes(path: Path | str) -> int:
    """Clean and dirty pages alike."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:  # It has just been renamed or closed.
        return 0
    whole_file, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    failed = _LIBC.syscall(_CACHESTAT, descriptor, whole_file, counts, 0)
    os.close(descriptor)
    if failed:
        raise OSError(ctypes.get_errno(), "cachestat failed")
    return counts[0] * _PAGE


def _files_held(folder: Path, process: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names)
    with suppress(OSError):
        links = {os.readlink(link): str(link) for link in (process / "fd").iterdir()}
        yield from (
            link for target, link in links.items() if target.endswith("(deleted)") and "streamconv" in target
        )


def measure(
    command: Sequence[object], folder: Path | None = None, watch: Callable[[], int] = int, quiet: bool = False
) -> Run:
    """`folder` holds the files whose cached pages count.

    `watch` is called many times a second, and may add more.
    """
    peak_cached = 0
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    with subprocess.Popen(
        launch, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL if quiet else None, text=True
    ) as launcher:
        process = Path(f"/proc/{int(launcher.stdout.readline())}")
        while launcher.poll() is None:
            cached = sum(map(cached_bytes, _files_held(folder, process))) if folder else 0
            peak_cached = max(peak_cached, cached + watch())
            time.sleep(0.05)
        seconds, cpu, peak, *counts = launcher.stdout.read().split()
    if launcher.returncode:
        raise SystemExit(f"failed: {command}")
    return Run(float(seconds), float(cpu), int(peak), peak_cached, *map(int, counts))


def direct_copy(source: Path, output: Path) -> list[object]:
    return ["dd", f"if={source}", f"of={output}", "bs=16M", "iflag=direct", "oflag=direct", "status=none"]


def median_ratio(runs: Sequence[Run], references: Sequence[Run]) -> float:
    """Each run is held against the reference from its own round, as the disk's speed drifts."""
    return median(run.seconds / reference.seconds for run, reference in zip(runs, references, strict=True))


def seconds_summary(runs: Sequence[Run]) -> str:
    seconds = [run.seconds for run in runs]
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def peak_mib(runs: Sequence[Run]) -> float:
    return max(run.peak_bytes for run in runs) / MIB


def exit_code(missed: Sequence[str]) -> int:
    print("Targets missed: " + ("; ".join(missed) or "none"))
    return int(bool(missed))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
