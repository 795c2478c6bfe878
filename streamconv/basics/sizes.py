"""Byte counts as people type and read them."""

from __future__ import annotations

import re

from streamconv.basics.errors import UsageError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")


def parse_size(size: int | str) -> int:
    """Units are binary however they are spelled, as in `docker run --memory`."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise UsageError(f"{size!r} is not a size; write it like 256MiB, 256m or 1.5G")
    return int(float(match[1]) * KIB ** " kmgt".index(match[2] or " "))


def format_size(count: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"
