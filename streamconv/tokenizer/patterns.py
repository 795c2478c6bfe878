"""Regular expressions for the tokenizers library, which uses Oniguruma's syntax."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any


def _escaped(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:X}}}"


def one_of(characters: Iterable[str], also: str = "") -> str:
    codes = sorted(set(map(ord, characters)))
    runs = ([code for _, code in run] for _, run in groupby(enumerate(codes), lambda pair: pair[1] - pair[0]))
    spans = (_escaped(run[0]) + (f"-{_escaped(run[-1])}" if len(run) > 1 else "") for run in runs)
    return f"[{''.join(spans)}{also}]"


def literal(text: str, between: str = "") -> str:
    return between.join(_escaped(ord(character)) for character in text)


def longest_of(texts: Iterable[str], between: str = "") -> str:
    ordered = sorted(texts, key=lambda text: (-len(text), text))
    return "|".join(literal(text, between) for text in ordered)


def replace(text: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": text}, "content": content}


def replace_matches(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
