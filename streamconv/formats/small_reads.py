"""Many small reads, such as of the header before each tensor, where waiting for a server is the cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from streamconv.basics.workers import side_by_side
from streamconv.storage import File, locations

_AT_ONCE = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_each(read: Callable[[Item], Result], items: Sequence[Item], file: File) -> list[Result]:
    """`file` is one of the files that are read, and shows whether they are on a server."""
    if not locations.scheme_of(file.location):
        return list(map(read, items))
    return side_by_side([partial(read, item) for item in items], _AT_ONCE)
