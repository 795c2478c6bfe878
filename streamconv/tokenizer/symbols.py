"""User-defined symbols, such as [INST], which sentencepiece never splits or merges.

As added tokens, each would start a new text with a new dummy prefix. So a pre-tokenizer isolates
them, and `ignore_merges` looks each stretch of text up whole. That lookup would also find pieces
which merging never reaches, such as "<0x41>", so a stretch that equals one is cut first.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from streamconv.tokenizer.patterns import literal, longest_of
from streamconv.tokenizer.spm_model import Kind, SpmModel

MAX_PATTERN_CHARACTERS = 200_000
_MOST_CUTS = 16


def symbol_steps(model: SpmModel) -> list[dict[str, Any]]:
    symbols = model.texts(Kind.USER_DEFINED)
    if not symbols:
        return []
    ranks = {
        text: -model.scores[id] for id, text in enumerate(model.pieces) if model.kinds[id] == Kind.NORMAL
    }
    texts = (text for text, kind in zip(model.pieces, model.kinds, strict=True) if kind != Kind.USER_DEFINED)
    unreachable = {text: cut for text in texts if (cut := len(merged(text, ranks)[0])) < len(text)}
    if sum(map(len, (*symbols, *unreachable))) > MAX_PATTERN_CHARACTERS:
        raise ValueError(
            f"its user symbols and unreachable pieces are over the limit of {MAX_PATTERN_CHARACTERS:,} "
            "characters"
        )
    heads = (f"{literal(text[:cut])}(?={literal(text[cut:])}\\z)" for text, cut in unreachable.items())
    cut_once = isolate(f"\\A(?:{'|'.join(heads)})")
    steps = [isolate(longest_of(symbols))]
    left = set(unreachable)
    while left:  # What remains after a cut may be another such piece.
        if len(steps) > _MOST_CUTS:
            raise ValueError("its unreachable pieces nest too deeply")
        steps.append(cut_once)
        left = {text[unreachable[text] :] for text in left} & unreachable.keys()
    return steps


def isolate(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def merged(text: str, ranks: Mapping[str, float], least_parts: int = 1) -> list[str]:
    """Merge as sentencepiece and tiktoken do: the lowest rank first, and the leftmost of equals."""
    parts = list(text)
    while len(parts) > least_parts:
        pairs = [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]
        if not pairs:
            break
        at = min(pairs)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
