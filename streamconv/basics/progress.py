"""Progress as the library reports it: bytes done and bytes in all.

A byte counts as done once it is converted, which is long before it is uploaded and published. A person
should also hear of that, and of retries, so remote storage tells `watcher`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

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


class Watcher:
    """Hears what remote storage is doing, from any thread. This one ignores it."""

    def retrying(self, name: str, cause: str) -> None:
        """A request has failed, and will be made again after a pause."""

    def will_upload(self, size: int) -> None:
        """A shard has been begun."""

    def uploaded(self, size: int) -> None:
        """The service has so many more bytes."""

    def writing_remotely(self) -> AbstractContextManager[None]:
        """Lasts until a remote OUTPUT is published, or the attempt has failed."""
        return nullcontext()


watcher = Watcher()  # There is one for the process, as there is one stderr. The progress bar takes its place.
