"""Reading and writing a tokenizer.json without holding it as objects, which would take many times its size.

Nearly all of the file is two long lists, the vocabulary and the merges. They are parsed a batch of items
at a time. The rest, which we call the outline, is parsed as usual.
"""

from __future__ import annotations

import io
import json
import operator
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from streamconv.basics.memory import Budget
from streamconv.formats.json_file import parse_object

MAX_TOKENS = 2**20
PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_MODEL_TYPES = ("BPE", "Unigram", "WordPiece", "WordLevel")

_BATCH = 500
_TEXT = rb'"[^"\\]{0,4096}(?:\\.[^"\\]{0,4096}){0,4096}"'
_NUMBER = rb"-?\d[\d.eE+-]{0,40}"
_MEMBER = rb"%b\s*:\s*%b" % (_TEXT, _NUMBER)  # "piece": id
_ELEMENT = rb"(?:%b|\[\s*%b\s*,\s*(?:%b|%b)\s*\])" % (_TEXT, _TEXT, _TEXT, _NUMBER)  # "a b" or a pair
# By the bracket that opens the list: a batch of items, and the comma or bracket after it.
_NEXT_BATCH = {
    opening: re.compile(rb"\s*(%b(?:\s*,\s*%b){0,%d})?\s*([,\]}])" % (item, item, _BATCH - 1))
    for opening, item in ((b"{", _MEMBER), (b"[", _ELEMENT))
}


class LongList:
    """The JSON object or array that opens at `start`. Raises ValueError if it is malformed."""

    def __init__(self, content: bytes, start: int) -> None:
        self._content, self.start, self.end = content, start, start + 1
        self.is_object = content[start : start + 1] == b"{"
        self._opening, self._closing = (b"{", b"}") if self.is_object else (b"[", b"]")
        self._batches: list[slice] = []
        follower = b","
        while follower == b",":
            match = _NEXT_BATCH[self._opening].match(content, self.end)
            is_empty_list = match and not self._batches and match[2] == self._closing
            if not match or match[2] not in (b",", self._closing) or not (match[1] or is_empty_list):
                raise ValueError(f"it is malformed near byte {self.end:,}")
            if match[1]:
                self._batches.append(slice(*match.span(1)))
            follower, self.end = match[2], match.end()

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def most_items(self) -> int:
        return _BATCH * len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        """The items of an object are pairs of key and value."""
        for span in self._batches:
            batch = json.loads(self._opening + self._content[span] + self._closing)
            yield from batch.items() if self.is_object else batch


def read_ids(vocabulary: LongList) -> dict[str, int]:
    """From an object of ids, or from a unigram model's array of [piece, score]."""
    ids: dict[str, int] = {}
    for position, item in enumerate(vocabulary):
        if isinstance(item, str):
            raise ValueError("its vocabulary has neither ids nor scores")
        text, id = item if vocabulary.is_object else (item[0], position)
        if type(id) is not int or not 0 <= id < MAX_TOKENS or position >= MAX_TOKENS:
            raise ValueError(f"an id is not a whole number within the limit of {MAX_TOKENS:,}")
        ids[text] = id
    return ids


class TokenizerJson:
    """Finding the parts takes no memory to speak of. Raises ValueError where the file is unsound."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._long_lists: dict[str, LongList] = {}
        for key, openings in (("vocab", rb"[\[{]"), ("merges", rb"\[")):
            match = re.search(rb'"%b"\s*:\s*(%b)' % (key.encode(), openings), content)
            if match:
                self._long_lists[key] = LongList(content, match.start(1))
        if "vocab" not in self._long_lists:
            raise ValueError("it has no vocabulary")
        self.vocabulary, self.merges = self._long_lists["vocab"], self._long_lists.get("merges")

    @property
    def has_merges_as_pairs(self) -> bool:
        """The tokenizers library writes ["a", "b"] from release 0.20 on, and "a b" before."""
        return isinstance(next(iter(self.merges or ()), None), list)

    def outline_spans(self) -> list[slice]:
        """What lies before, between and after the long lists."""
        spans, position = [], 0
        for items in sorted(self._long_lists.values(), key=lambda items: items.start):
            spans.append(slice(position, items.start))
            position = items.end
        return [*spans, slice(position, len(self.content))]

    def read_outline(self, name: str, budget: Budget) -> dict[str, Any]:
        """The document, with None in place of each long list."""
        text = b"null".join(memoryview(self.content)[span] for span in self.outline_spans())
        outline = parse_object(text, name, budget)
        model = outline.get("model")
        if not isinstance(model, dict) or model.get("vocab", "absent") is not None:
            raise ValueError("it has no model")
        if model.get("type", "BPE") not in _MODEL_TYPES:
            raise ValueError("its model is of an unknown type")
        return outline

    def read_ids(self) -> dict[str, int]:
        ids = read_ids(self.vocabulary)
        for merge in self.merges or ():
            pair = merge.split(" ") if isinstance(merge, str) else merge
            if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids:
                raise ValueError("a merge is not a pair of its tokens")
        return ids

    def with_outline(self, outline: dict[str, Any]) -> bytes:
        """A file with this outline and the same long lists."""
        placeholders = {key: f"\0{key}" for key in outline["model"] if key in self._long_lists}
        rest = json.dumps(outline | {"model": outline["model"] | placeholders}).encode()
        parts: list[bytes | memoryview] = []
        for key, placeholder in placeholders.items():
            before, _, rest = rest.partition(json.dumps(placeholder).encode())
            items = self._long_lists[key]
            parts += [before, memoryview(self.content)[items.start : items.end]]
        return b"".join([*parts, rest])


def new_file(outline: dict[str, Any], vocabulary: Iterable[tuple[str, int]], merges: Iterable[str]) -> bytes:
    """The file of a BPE model, with its merges in the form that every release reads."""
    model = {key: value for key, value in outline["model"].items() if key not in ("vocab", "merges")}
    steps = {key: value for key, value in outline.items() if key != "model"}
    opening = json.dumps(steps | {"model": model | {"vocab": {}}}, ensure_ascii=False).removesuffix("}}}")
    out = io.BytesIO()
    out.write(opening.encode())
    _write_items(out, vocabulary, dict)
    out.write(b'}, "merges": [')
    _write_items(out, merges, list)
    out.write(b"]}}")
    return out.getvalue()


def _write_items(out: io.BytesIO, items: Iterable[Any], kind: type) -> None:
    """Into an open JSON object or array, a batch at a time."""
    waiting, separator = iter(items), b""
    while batch := kind(islice(waiting, _BATCH)):
        out.write(separator + json.dumps(batch, ensure_ascii=False)[1:-1].encode())
        separator = b", "


def inserted_ids(step: dict[str, Any]) -> list[int]:
    """The ids that an outline's steps put around a text. Nothing ties them to the vocabulary."""
    inner = [step.get("post_processor"), step.get("padding"), *step.get("processors", ())]
    ids = [id for other in inner if other for id in inserted_ids(other)]
    ids += [id for token in step.get("special_tokens", {}).values() for id in token["ids"]]
    ids += [step[role][1] for role in ("cls", "sep") if role in step]
    ids += [step["pad_id"]] if "pad_id" in step else []
    return list(map(operator.index, ids))
