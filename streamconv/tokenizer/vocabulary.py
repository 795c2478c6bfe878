"""The little that we keep of a vocabulary, since all of it would take tens of megabytes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

FIRST_PIECES = 4096  # Enough to compare a tokenizer with the rows of an embedding.

_LOOKS_SPECIAL = re.compile(r"[<\[](?=.*[A-Za-z]).*[>\]]")  # <s>, <|im_end|>, [INST]


@dataclass(frozen=True)
class Vocabulary:
    """Without the tokens that were added to it."""

    size: int  # One more than its largest id.
    count: int  # Less than its size, if it skips some ids.
    ids: dict[str, int]  # Of the pieces that were asked for, and of those that look like special tokens.
    first_pieces: dict[str, int]  # Those with the lowest ids, which are the commonest.
    digest: str  # Of every piece with its id.

    @classmethod
    def of(cls, pieces: Iterable[tuple[str, int]], wanted: Collection[str]) -> Vocabulary:
        size, count, ids, first_pieces, hashes = 0, 0, {}, {}, 0
        for text, id in pieces:
            size, count = max(size, id + 1), count + 1
            # A sum does not depend on the order in which a file lists the pieces.
            hashes += int(hashlib.sha256(f"{id} {text}".encode(errors="surrogatepass")).hexdigest(), 16)
            if text in wanted or _LOOKS_SPECIAL.fullmatch(text):
                ids[text] = id
            if id < FIRST_PIECES:
                first_pieces[text] = id
        if not size:
            raise ValueError("its vocabulary is empty")
        return cls(size, count, ids, first_pieces, f"{hashes:x}")
