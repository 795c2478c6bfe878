"""A tokenizer.json, read without holding its merges as objects, which would take many times the file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamconv.formats.json_file import parse_object
from streamconv.memory import Budget
from streamconv.sizes import MIB

MAX_TOKENS = 2**20
_MODEL_TYPES = ("BPE", "Unigram", "WordPiece", "WordLevel")

_TEXT = rb'"[^"\\]{0,4096}(?:\\.[^"\\]{0,4096}){0,4096}"'
_NUMBER = rb"-?\d[\d.eE+-]{0,40}"
_BATCH = 500
_MEMBER = rb"%b\s*:\s*%b" % (_TEXT, _NUMBER)
_ELEMENT = rb"(?:%b|\[\s*%b\s*,\s*(?:%b|%b)\s*\])" % (_TEXT, _TEXT, _TEXT, _NUMBER)
_ITEMS = {
    opening: re.compile(rb"\s*(%b(?:\s*,\s*%b){0,%d})?\s*([,\]}])" % (item, item, _BATCH))
    for opening, item in ((b"{", _MEMBER), (b"[", _ELEMENT))
}


class LongList:
    """The JSON object or array that opens at `start`, a batch of items at a time."""

    def __init__(self, content: bytes, start: int) -> None:
        self._content, self.start, self.end, self.count = content, start, start, 0

    def __iter__(self) -> Iterator[Any]:
        opening = self._content[self.start : self.start + 1]
        closing, position = b"}" if opening == b"{" else b"]", self.start + 1
        while True:
            match = _ITEMS[opening].match(self._content, position)
            if not match or match[2] not in (b",", closing) or not (match[1] or position == self.start + 1):
                raise ValueError(f"it is malformed near byte {position:,}")
            batch = json.loads(opening + (match[1] or b"") + closing)
            self.count += len(batch)
            yield from batch.items() if opening == b"{" else batch
            position = self.end = match.end()
            if match[2] == closing:
                return


def read_ids(items: LongList, budget: Budget) -> dict[str, int]:
    """From an object of ids, or from a unigram model's list of [piece, score]."""
    ids: dict[str, int] = {}
    for count, item in enumerate(items):
        text, id = item if isinstance(item, tuple) else (item[0], count)
        if type(id) is not int or not 0 <= id < MAX_TOKENS or count >= MAX_TOKENS or isinstance(item, str):
            raise ValueError(f"an id is not a whole number within the limit of {MAX_TOKENS:,}")
        ids[text] = id
        if count % 16_384 == 16_383:  # A dict grows by doubling.
            budget.require(3 * MIB + 60 * count, "this tokenizer's vocabulary")
    return ids


@dataclass(frozen=True)
class TokenizerJson:
    content: bytes
    outline: dict[str, Any]  # All of it but the vocabulary and the merges.
    ids: dict[str, int]
    long_lists: dict[str, LongList]

    def with_outline(self, outline: dict[str, Any]) -> bytes:
        marks = {key: f"\0{key}" for key in self.long_lists}
        content = json.dumps(outline | {"model": outline["model"] | marks}).encode()
        for key, items in self.long_lists.items():
            content = content.replace(
                json.dumps(marks[key]).encode(), self.content[items.start : items.end], 1
            )
        return content


def read_tokenizer_json(content: bytes, name: str, budget: Budget) -> TokenizerJson:
    """Raises ValueError, with the reason, if the tokenizers library could not load it."""
    long_lists = {}
    for key, openings in (("vocab", rb"[\[{]"), ("merges", rb"\[")):
        match = re.search(rb'"%b"\s*:\s*(%b)' % (key.encode(), openings), content)
        if match:
            long_lists[key] = LongList(content, match.start(1))
    if "vocab" not in long_lists:
        parse_object(content, name, budget)
        raise ValueError("it has no vocabulary")
    ids = read_ids(long_lists["vocab"], budget)
    for merge in long_lists.get("merges", ()):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids:
            raise ValueError("a merge is not a pair of its tokens")

    kept, position = [], 0
    for items in sorted(long_lists.values(), key=lambda items: items.start):
        kept += [memoryview(content)[position : items.start], memoryview(b"null")]
        position = items.end
    budget.require(
        len(content) - sum(items.end - items.start for items in long_lists.values()), f"reading {name}"
    )
    outline = parse_object(b"".join([*kept, memoryview(content)[position:]]), name, budget)
    model = outline.get("model")
    if (
        not isinstance(model, dict)
        or model.get("vocab", 0) is not None
        or model.get("type", "BPE") not in _MODEL_TYPES
    ):
        raise ValueError("its model is missing or of an unknown type")
    return TokenizerJson(content, outline, ids, long_lists)
