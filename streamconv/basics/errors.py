"""The errors that callers see. Each message is one line that is safe to log."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

# What stands between "://" and an @ is a secret in these three cases. Any other @ is part of a path.
_URL_USER = re.compile(
    r"""(?<=://)(?:
        (?!localhost:)[\w-]*:\S*(?=@(?:[\w-]+\.){2})  # A name, a colon, and a full host name after the @.
        | [^/\s]*  # No slash comes before the @.
        | [^/\s:\[]*:(?!\d+/)\S*  # A colon that starts no port, so the slashes are part of a password.
    )@""",
    re.VERBOSE,
)
_URL_QUERY = re.compile(r"(://[^\s?]*)\?\S*?(?=[.,:;)'\"]*(?:\s|$))")
_PASSING_OS_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)


def safe_text(text: str) -> str:
    """Drop the secrets that URLs carry, and escape whatever a terminal would act on."""
    text = _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some_of(names: Sequence[str], most: int = 6) -> str:
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


class StreamconvError(Exception):
    """The base of every error that streamconv raises on purpose."""

    result: object = None  # What the command did find out, where that is worth having.

    def __init__(self, message: str, *, retry: bool = False) -> None:
        super().__init__(safe_text(message))
        self.retry = retry  # Whether the same command may work if it is run again.

    def __reduce__(self) -> tuple[Any, ...]:
        """Executors pickle errors, and the default way would pass the whole message to `__init__` again."""
        return type(self).__new__, (type(self), *self.args), self.__dict__

    def add(self, sentence: str) -> None:
        self.args = (safe_text(f"{self}. {sentence}"),)


class UsageError(StreamconvError):
    """An option is unknown, malformed or out of range."""


class InputError(StreamconvError):
    """An input is damaged, ambiguous or of an unsupported kind."""


class IncompleteError(InputError):
    """A checkpoint ends too early, as it also does while it is being saved."""


class Remedy(NamedTuple):
    """Settings that would settle a question, as the user types them, and when to choose them."""

    settings: Mapping[str, str]
    when: str = ""

    def spelled(self, own_flags: Mapping[str, str]) -> str:
        words = [f"{own_flags.get(key, f'--set {key}')}={text}" for key, text in self.settings.items()]
        return " ".join([*words, self.when]).strip()


class SettingError(InputError):
    """A setting is open or disputed. The remedies are data, as each command spells its flags its own way."""

    def __init__(self, problem: str, *remedies: Remedy, hint: str = "") -> None:
        self.problem, self.remedies, self.hint = problem, remedies, hint
        super().__init__(self.spelled({}))

    def add(self, sentence: str) -> None:
        self.hint = ". ".join(filter(None, (self.hint, sentence)))
        super().add(sentence)

    def spelled(self, own_flags: Mapping[str, str]) -> str:
        choices = " or ".join(remedy.spelled(own_flags) for remedy in self.remedies)
        advice = choices and f"Pass {choices}"
        return ". ".join(filter(None, (self.problem, advice, self.hint)))


class SourceChangedError(InputError):
    """A file was rewritten while it was being read."""

    @classmethod
    def of(cls, name: str) -> SourceChangedError:
        return cls(
            f"{name} changed while it was being read, so nothing was published. If a trainer is "
            "still saving to it, use a numbered checkpoint or a copy",
            retry=True,
        )


class StorageError(StreamconvError):
    """A disk or a server failed or refused. Finished shards are kept for the next attempt."""


class NotFoundError(StorageError):
    """A file is known not to exist, as opposed to being out of reach."""


class MismatchError(StreamconvError):
    """A check of a converted model failed: it differs from its source, or its loss is too high."""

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
        raise StorageError(
            f"{error.filename or subject}: {error.strerror or error}", retry=error.errno in _PASSING_OS_ERRORS
        ) from error
