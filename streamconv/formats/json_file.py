"""JSON files: users' in whatever way they were saved, ours always the same way."""

from __future__ import annotations

import json
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import MIB
from streamconv.formats.signatures import bad_download
from streamconv.storage import File

MAX_JSON_BYTES = 4 * MIB  # For all but tokenizers. The index of 2,000 layers is 1.6 MB.
_BYTES_PER_VALUE = 200  # In Python, with its key and its place in a dict.


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        for key, value in pairs:
            if document[key] is not value and document[key] != value:  # NaN is unequal to itself.
                raise ValueError(f"the key {key[:80]!r} is given twice, with different values")
    return document


def read_object(file: File, budget: Budget) -> dict[str, Any]:
    return parse_object(file.read_whole(MAX_JSON_BYTES, "such a file"), file.name, budget)


def memory_to_parse(content: bytes, span: slice = slice(None)) -> int:
    """A few bytes of JSON can make a large object, and one wide character makes each take four bytes."""
    start, stop, _ = span.indices(len(content))
    values = sum(content.count(mark, start, stop) for mark in b",[{")
    return _BYTES_PER_VALUE * values + 8 * (stop - start)


def parse_object(content: bytes, name: str, budget: Budget) -> dict[str, Any]:
    if kind := bad_download(content):
        raise InputError(f"{name} is {kind}")
    needed = memory_to_parse(content)
    if needed > MIB:
        budget.require(needed, f"reading {name}")
    try:
        document = json.loads(content, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{name} must hold a JSON object")
    return document


def serialize(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
