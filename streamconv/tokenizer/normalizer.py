"""sentencepiece's normalizer as steps of the tokenizers library.

sentencepiece replaces the longest rule at each position. The library's Precompiled step reads the
same map, but by grapheme and shortest rule first, so it loses accents and leaves others uncomposed.
It is right on lone characters, though, and nearly every longer rule is "map each character, then
NFC". So we fence off what sentencepiece would take as one match, map characters one by one, and
apply NFC inside the fences. Every rule of the map is checked against that account.
"""

from __future__ import annotations

import base64
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from streamconv.tokenizer.charsmap import Node, read_charsmap
from streamconv.tokenizer.patterns import literal, longest_of, one_of, replace, replace_matches
from streamconv.tokenizer.spm_model import Kind, SpmModel

SPACE = "\u2581"

# Noncharacters, which Unicode sets aside for a program's internal use.
_FENCE, _GAP, *_STAND_INS = map(chr, range(0xFDD0, 0xFDF0))
# Marks, and Hangul's vowels and final consonants: all that NFC may join to what comes before.
_COMPOSING = r"\p{M}\x{1160}-\x{11FF}"
# Each is one more pass over every text that is tokenized.
_MOST_EXCEPTIONS = 100

NormalizerStep = dict[str, Any]


def normalizer_steps(
    model: SpmModel, normalized_tokens: Sequence[str], prefix_after_tokens: bool
) -> list[NormalizerStep]:
    """Raises ValueError, with the reason, if no steps are exact.

    The library cuts a text at each added token and normalizes the stretches one by one, so each gets the
    dummy prefix. At `normalized_tokens` it cuts only after normalizing, so there these steps decide
    whether a prefix follows.
    """
    steps = [{"type": "Prepend", "prepend": " "}] if model.dummy_prefix else []
    if normalized_tokens:
        token = f"(?:{longest_of(normalized_tokens)})"
        steps.append(replace_matches(f"\\A (?={token})", ""))
        if prefix_after_tokens:  # But "[INST] Hi" must not get a second space.
            opening = one_of(text[0] for text in normalized_tokens)
            steps.append(replace_matches(f"(?={opening}){token}\\K(?=[^ ])(?!{token})", " "))
    if model.charsmap:
        steps += _charsmap_steps(model.charsmap, tuple(model.texts(Kind.USER_DEFINED)))
    if model.remove_extra_whitespace:
        steps.append(replace_matches(" {2,}", " "))
        if not model.dummy_prefix:
            steps.append(replace_matches(r"\A ", ""))
    steps.append(replace(" ", SPACE))
    if model.remove_extra_whitespace:
        steps.append(replace_matches(SPACE + r"+\z", ""))
    return steps


def decoder(strips_prefix: bool, strips_spaces: bool = False) -> dict[str, Any]:
    """The step of a tokenizer.json that turns sentencepiece's pieces back into text."""
    steps = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips_spaces:
        steps.append(replace_matches(r"\A +", ""))
    elif strips_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


@lru_cache(maxsize=1)
def _charsmap_steps(charsmap: bytes, symbols: tuple[str, ...]) -> list[NormalizerStep]:
    root = read_charsmap(charsmap)
    mapped = {character: node.result for character, node in root.children.items() if node.result is not None}
    followers, exceptions = _check_rules(root, mapped)
    stand_ins = _stand_ins(symbols, root)

    # The fences are set in two steps. The first puts a gap character at every place where a fence may be
    # needed. The second finds each match of sentencepiece's, and replaces the gap after it with a fence. A
    # single step would have to replace the empty text after a match, and releases 0 and 1 of the library
    # do that differently.
    gap = literal(_GAP)
    gap_before = one_of([*mapped, *followers], also=_COMPOSING)
    gap_after = one_of([*mapped, *followers, *(symbol[-1] for symbol in symbols)])
    # A user's symbol is matched before any rule, and left as it is.
    matches = [longest_of(symbols, between=f"{gap}?")] if symbols else []
    if followers:
        matches.append(f"(?=[\\s\\S]{gap}{one_of(followers)}){_longer_rules(root, {})}")
    matches.append(f"[^{gap}]")
    return [
        replace_matches(f"(?!\\A)(?:(?<={gap_after})|(?={gap_before}))", _GAP),
        replace_matches(f"(?:{'|'.join(matches)})\\K{gap}", _FENCE),
        *(replace(symbol, stand_in) for symbol, stand_in in stand_ins.items()),
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()},
        replace(_GAP, ""),
        *(replace(text, result) for text, result in exceptions.items()),
        {"type": "NFC"},
        replace(_FENCE, ""),
        *(replace(stand_in, symbol) for symbol, stand_in in stand_ins.items()),
    ]


def _check_rules(root: Node, mapped: dict[str, str]) -> tuple[set[str], dict[str, str]]:
    """The characters that continue a rule, and the replacements to make where NFC would not do."""
    one_by_one = str.maketrans(mapped)
    followers: set[str] = set()
    exceptions: dict[str, str] = {}
    for text, result in root.rules():
        followers.update(text[1:])
        parts = text.translate(one_by_one)
        # The library's NFC tables are old, and every newer composition is above U+FFFF.
        if parts != result and (unicodedata.normalize("NFC", parts) != result or max(result) > "\uffff"):
            exceptions[parts] = result
            followers.update(parts[1:])  # Fenced, so that the replacement cannot span two matches.
    refusal = ValueError("its normalization rules are neither simple nor NFKC's")
    if len(exceptions) > _MOST_EXCEPTIONS or "" in exceptions:
        raise refusal
    exceptions = dict(sorted(exceptions.items(), key=lambda item: (-len(item[0]), item)))

    has_exception = re.compile("|".join(map(re.escape, exceptions))).search
    for text, result in root.rules() if exceptions else ():
        parts = text.translate(one_by_one)
        if has_exception(parts):
            for old, new in exceptions.items():
                parts = parts.replace(old, new)
            if unicodedata.normalize("NFC", parts) != result:
                raise refusal
    # The closing NFC must find nothing to do in characters that the map leaves alone.
    if not all(unicodedata.is_normalized("NFC", chr(code)) or chr(code) in mapped for code in range(0x10000)):
        raise refusal
    return followers, exceptions


def _longer_rules(node: Node, known: dict[Node, str]) -> str:
    """A pattern for the longest rule that continues from `node`, where `known` starts empty at the root."""
    at_root = not known
    known.setdefault(node, "")
    branches: dict[str, list[str]] = {}
    for character, child in node.children.items():
        if child.children:
            rest = known.get(child) or _longer_rules(child, known)
            optional = child.result is not None and not at_root
            branches.setdefault(rest + "?" * optional, []).append(character)
        elif not at_root:
            branches.setdefault("", []).append(character)
    gap = "" if at_root else literal(_GAP)
    known[node] = f"(?:{'|'.join(gap + one_of(characters) + rest for rest, characters in branches.items())})"
    return known[node]


def _stand_ins(symbols: Sequence[str], root: Node) -> dict[str, str]:
    """Symbols of one character that the map would change, such as a newline, hide from it for a while."""
    changed = {character for character, node in root.children.items() if node.result is not None}
    hidden = [symbol for symbol in symbols if symbol in changed]
    for symbol in symbols:
        if changed.intersection(symbol).difference(hidden) or not unicodedata.is_normalized("NFC", symbol):
            raise ValueError(f"normalizing would change its user-defined symbol {symbol!r}")
    if len(hidden) > len(_STAND_INS):
        raise ValueError("normalizing would change many of its user-defined symbols")
    return dict(zip(hidden, _STAND_INS, strict=False))
