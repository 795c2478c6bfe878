"""Progress as the library reports it: bytes done and bytes in all."""

from __future__ import annotations

from collections.abc import Callable

OnProgress = Callable[[int, int], None]


def progress_counter(on_progress: OnProgress | None, total: int, done: int = 0) -> Callable[[int], None]:
    """Report the starting point, and return a function that adds to it."""

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if on_progress:
            on_progress(done, total)

    advance(0)
    return advance
