"""Progress on stderr: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import shutil
import sys
from time import monotonic

from streamconv.basics.sizes import format_size
from streamconv.cli.process import write_to_stderr

_SECONDS_BETWEEN_BARS = 0.1
_SECONDS_BETWEEN_LINES = 15.0
_WIDEST_BAR = 30


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class ProgressBar:
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._start: tuple[float, int] | None = None
        self._last_shown, self._done = 0.0, 0
        self._line_open = False

    def __call__(self, done: int, total: int) -> None:
        now = monotonic()
        # Bytes kept from an earlier attempt do not count towards the rate. A fall means a new job.
        if self._start is None or done < self._done:
            self._start, self._last_shown = (now, done), now
        self._done = done
        pause = _SECONDS_BETWEEN_BARS if self._on_terminal else _SECONDS_BETWEEN_LINES
        if done == self._start[1] or (done < total and now - self._last_shown < pause):
            return
        self._last_shown = now
        rate = (done - self._start[1]) / max(now - self._start[0], 1e-9)
        line = (
            f"{100 * done // total:3}%  {format_size(done)} of {format_size(total)}  "
            f"{format_size(rate)}/s  {_clock((total - done) / rate)} left"
        )
        if not self._on_terminal:
            write_to_stderr(f"{line}\n")
            return
        columns = shutil.get_terminal_size().columns - 1
        width = max(0, min(_WIDEST_BAR, columns - len(line) - 3))
        write_to_stderr("\r" + f"[{'#' * (width * done // total):-<{width}}] {line}"[:columns] + "\x1b[K")
        self._line_open = True
        if done == total:
            self.__exit__()

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line_open:
            self._line_open = False
            write_to_stderr("\n")
