"""JSON files: users' in whatever way they were saved, ours always the same way."""

from __future__ import annotations

import json
from typing import Any

from streamconv.errors import InputError
from streamconv.formats.signatures import bad_download
from streamconv.sizes import MIB

MAX_JSON_BYTES = 1 * MIB  # For all but tokenizers. The index of a 405B model is 94 KB.


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        for key, value in pairs:
            if document[key] != value:
                raise ValueError(f"the key {key[:80]!r} is given twice, with different values")
    return document


def parse_object(content: bytes, name: str) -> dict[str, Any]:
    kind = bad_download(content)
    if kind:
        raise InputError(f"{name} is {kind}")
    try:
        document = json.loads(content, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{name} must hold a JSON object")
    return document


def serialize(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
