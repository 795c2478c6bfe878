"""Chat templates: reading one, and finding the token with which it ends the model's turn.

Rendering a template needs Jinja, so it is read instead. After each place where it writes a message's
content, the first special token that follows ends that turn.
"""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from streamconv.errors import InputError
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.formats.signatures import bad_download
from streamconv.memory import Budget
from streamconv.storage import locations, open_file

Templates = dict[str, str]  # By name. The usual one is "default".

_TAG = re.compile(r"(\{%(?:[^%]|%(?!\})){0,4000}%\}|\{#[^#]{0,4000}#\})")
_KEYWORD = re.compile(r"\{%[-+]?\s*(\w+)")
_CONTENT = (re.compile(r"""\[['"]content['"]\]|\.content\b"""), re.compile(r"\bcontent\b"))
_OWN_TURN = re.compile(r"""(==|(?<!not) in)\s*[\[(]?[^=]{0,40}?['"](assistant|model)['"]""")
_OTHER_TURN = re.compile(
    r"""(==|(?<!not) in)\s*[\[(]?['"](user|system|tool|ipython|human|tool_results)['"]"""
)
_FURTHEST = 200  # Pieces of template between a message and its end.


def templates_in(value: Any, name: str) -> Templates:
    """From the chat_template of a config, which is one text or a list of named ones."""
    with suppress(TypeError, KeyError):
        listed = value if isinstance(value, list) else [{"name": "default", "template": value}]
        found = value if isinstance(value, dict) else {item["name"]: item["template"] for item in listed}
        if found and all(isinstance(text, str) for pair in found.items() for text in pair):
            return dict(found)
    raise InputError(f"{name} has no chat_template that is a text or a list of named ones")


def read_templates(location: str, budget: Budget) -> Templates:
    content = open_file(location).read_whole(MAX_JSON_BYTES, "a chat template")
    kind = bad_download(content.strip())
    if kind and not content.lstrip().startswith(b"<"):
        raise InputError(f"the chat template {location} is {kind}")
    try:
        document = parse_object(content, location, budget)
    except InputError:
        if locations.base_name(location).lower().endswith(".json"):
            raise
    else:
        return templates_in(document.get("chat_template"), location)
    try:
        return {"default": io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()}
    except UnicodeDecodeError:
        raise InputError(f"the chat template {location} is not UTF-8 text; save it as UTF-8") from None


def _keyword(piece: str) -> str:
    match = _KEYWORD.match(piece)
    return match[1] if match else ""


def turn_ends(template: str, special: Collection[str]) -> list[str]:
    """Leaves out `eos_token`, which ends generation anyway."""
    pieces = [piece for piece in _TAG.split(template) if not piece.startswith("{#")]
    used = sorted((text for text in special if text.strip() and text in template), key=len, reverse=True)
    token = re.compile("|".join([*map(re.escape, used), r"\beos_token\b"]))
    for content in _CONTENT:
        ends: dict[bool, list[str]] = {True: [], False: []}
        for index, is_own_turn in _pieces_in_turns(pieces):
            written = content.search(pieces[index])
            if written:
                following = (token.search(text) for text in _written_after(pieces, index, written.end()))
                ends[is_own_turn] += [match[0] for match in [next(filter(None, following), None)] if match]
        if ends[True] or ends[False]:
            return [text for text in dict.fromkeys(ends[True] or ends[False]) if text in used]
    return []


def _pieces_in_turns(pieces: Sequence[str]) -> Iterator[tuple[int, bool]]:
    """What a loop writes for the model's turns, with whether it is for those alone."""
    loops, conditions = 0, list[str]()
    for index, piece in enumerate(pieces):
        keyword = _keyword(piece)
        loops += {"for": 1, "endfor": -1}.get(keyword, 0)
        if keyword in ("elif", "else", "endif") and conditions:
            conditions.pop()
        if keyword in ("if", "elif", "else"):
            conditions.append(piece)
        elif keyword in ("", "set") and loops > 0:
            own = [bool(_OWN_TURN.search(condition)) for condition in conditions[-8:]]
            if not any(
                _OTHER_TURN.search(test) and not mine for test, mine in zip(conditions[-8:], own, strict=True)
            ):
                yield index, any(own)


def _written_after(pieces: Sequence[str], index: int, position: int) -> Iterator[str]:
    """What follows in the same turn, without the other branches of a choice or the next turn's opening."""
    yield pieces[index][position:]
    depth, skipped_from = 0, None
    for piece in pieces[index + 1 : index + _FURTHEST]:
        keyword = _keyword(piece)
        depth += keyword in ("if", "for")
        if skipped_from is None:
            if (keyword in ("elif", "else") and depth == 0) or (
                keyword == "if" and "add_generation_prompt" in piece
            ):
                skipped_from = depth
            elif keyword == "endfor" and depth == 0:
                return
            elif keyword in ("", "set"):
                yield piece
        if keyword in ("endif", "endfor"):
            skipped_from = None if skipped_from == depth else skipped_from
            depth = max(depth - 1, 0)
