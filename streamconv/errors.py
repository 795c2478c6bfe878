"""The errors that callers see. Each message is one line that is safe to log."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_URL_USER = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?\S*?(?=[.,:;)'\"]*(?:\s|$))")


def safe_text(text: str) -> str:
    """Drop the secrets that URLs carry, and escape whatever a terminal would act on."""
    text = _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some_of(names: Sequence[str], most: int = 6) -> str:
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


class StreamconvError(Exception):
    """The base of every error that streamconv raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(safe_text(message))


class UsageError(StreamconvError):
    """An option is unknown, malformed or out of range."""


class InputError(StreamconvError):
    """An input is damaged, ambiguous or of an unsupported kind. Trying again will not help."""


class SourceChangedError(InputError):
    """A file was rewritten while it was being read."""

    @classmethod
    def of(cls, name: str) -> SourceChangedError:
        return cls(
            f"{name} changed while it was being read, so nothing was published. If a trainer is "
            "still saving to it, use a numbered checkpoint or a copy"
        )


class StorageError(StreamconvError):
    """A disk or a server failed or refused. Finished shards are kept for the next run."""


class NotFoundError(StorageError):
    """A file is known not to exist, as opposed to being out of reach."""


class MismatchError(StreamconvError):
    """A converted folder differs from its source."""

    def __init__(
        self, message: str, tensor: str | None = None, position: tuple[int, ...] | None = None
    ) -> None:
        super().__init__(message)
        self.tensor = tensor
        self.position = position


@contextmanager
def os_errors_reported(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{error.filename or subject}: {error.strerror or error}") from error
