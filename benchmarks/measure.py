"""Timing whole processes from a cold cache to synced output, with their peak memory. Linux only."""

from __future__ import annotations

import argparse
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

# A child's peak memory starts at its parent's, so the parent is a fresh, small Python.
_LAUNCHER = """
import os, sys
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
print(child, flush=True)
_, status, usage = os.wait4(child, 0)
print(usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    timeline: list[tuple[float, int]]  # Seconds and resident bytes.


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--folder", default=tempfile.gettempdir(), help="where the large files go, until the end"
    )
    return result


@contextmanager
def scratch(folder: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="streamconv-benchmark-", dir=folder) as path:
        yield Path(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def make_cold(folder: Path) -> None:
    os.sync()
    try:
        Path("/proc/sys/vm/drop_caches").write_text("3")
    except OSError:  # Without root, only our own files can be dropped.
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(2)  # The disk may still be discarding the last run's output.


def measure(command: Sequence[object], watch: Callable[[], object] = int) -> Run:
    """`watch` is called a few times a second while the command runs."""
    started, timeline = time.monotonic(), []
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, text=True) as launcher:
        memory = Path(f"/proc/{int(launcher.stdout.readline())}/statm")
        while launcher.poll() is None:
            with suppress(OSError):
                resident = int(memory.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
                timeline.append((time.monotonic() - started, resident))
            watch()
            time.sleep(0.05)
        peak, cpu = launcher.stdout.read().split()
    if launcher.returncode:
        raise SystemExit(f"failed: {command}")
    os.sync()
    return Run(time.monotonic() - started, float(cpu), int(peak), timeline)


def median_ratio(runs: Sequence[Run], references: Sequence[Run]) -> float:
    """Each run is held against the reference from its own round, as the disk's speed drifts."""
    return median(run.seconds / reference.seconds for run, reference in zip(runs, references, strict=True))


def seconds_summary(runs: Sequence[Run]) -> str:
    seconds = [run.seconds for run in runs]
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def peak_mib(runs: Sequence[Run]) -> float:
    return max(run.peak_bytes for run in runs) / MIB


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
