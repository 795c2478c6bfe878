"""Progress on stderr: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import math
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from streamconv.basics import progress
from streamconv.basics.sizes import format_size
from streamconv.cli.process import say, write_to_stderr

_SECONDS_BETWEEN_BARS = 0.1
_SECONDS_BETWEEN_LINES = 15.0
_WIDEST_BAR = 30


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def _columns() -> int:
    return shutil.get_terminal_size().columns - 1


class ProgressBar(progress.Watcher):
    """With a remote OUTPUT it says what follows the last converted byte, and reaches 100% only after that."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._pause = _SECONDS_BETWEEN_BARS if self._on_terminal else _SECONDS_BETWEEN_LINES
        self._start: tuple[float, int] | None = None
        self._last_shown, self._last_retry_shown = 0.0, -math.inf
        self._done = self._total = 0
        self._unsent: int | None = None  # None unless shards are going to a remote OUTPUT.
        self._line_open = False
        self._lock = threading.Lock()

    def __call__(self, done: int, total: int) -> None:
        with self._lock:
            now = monotonic()
            # Bytes kept from an earlier attempt do not count towards the rate. A fall means a new job.
            if self._start is None or done < self._done:
                self._start, self._last_shown = (now, done), now
            self._done, self._total = done, total
            self._show(now, at_once=done == total)

    def retrying(self, name: str, cause: str) -> None:
        with self._lock:
            now = monotonic()
            if now - self._last_retry_shown >= _SECONDS_BETWEEN_LINES:  # Dozens of requests may be failing.
                self._last_retry_shown = now
                self._end_line()
                say(f"retrying {name} ({cause})")

    def will_upload(self, size: int) -> None:
        with self._lock:
            self._unsent = (self._unsent or 0) + size

    def uploaded(self, size: int) -> None:
        with self._lock:
            if self._unsent:
                self._unsent = max(self._unsent - size, 0)
                self._show(monotonic(), at_once=not self._unsent and self._done == self._total)

    @contextmanager
    def writing_remotely(self) -> Iterator[None]:
        try:
            yield
            if self._unsent is not None:
                self._unsent = None
                self._show(monotonic(), at_once=True)
        finally:  # Even after a failure, the next step of a run may follow.
            self._unsent = None
            self._end_line()

    def _show(self, now: float, at_once: bool) -> None:
        if not self._start or self._done == self._start[1]:
            return
        if not at_once and now - self._last_shown < self._pause:
            return
        self._last_shown = now
        done, total = self._done, self._total
        if done == total and self._unsent is not None:
            self._write(
                f"finishing uploads: {format_size(self._unsent)} to go" if self._unsent else "publishing"
            )
            return
        rate = (done - self._start[1]) / max(now - self._start[0], 1e-9)
        line = (
            f"{100 * done // total:3}%  {format_size(done)} of {format_size(total)}  "
            f"{format_size(rate)}/s  {_clock((total - done) / rate)} left"
        )
        if self._on_terminal:
            width = max(0, min(_WIDEST_BAR, _columns() - len(line) - 3))
            line = f"[{'#' * (width * done // total):-<{width}}] {line}"
        self._write(line)
        if done == total:
            self._end_line()

    def _write(self, line: str) -> None:
        write_to_stderr(f"\r{line[: _columns()]}\x1b[K" if self._on_terminal else f"{line}\n")
        self._line_open = self._on_terminal

    def _end_line(self) -> None:
        if self._line_open:
            self._line_open = False
            write_to_stderr("\n")

    def __enter__(self) -> ProgressBar:
        self._replaced, progress.watcher = progress.watcher, self
        return self

    def __exit__(self, *_: object) -> None:
        progress.watcher = self._replaced
        self._end_line()
