"""Text to ids, with the tokenizer that a model folder holds.

A library takes hundreds of bytes for each character, so a long text goes in parts. A part ends only where a
word and a token both end. It is tokenized behind the text that comes before it, whose ids are then dropped,
since a tokenizer treats the start of a text differently.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, MutableSequence
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

from streamconv.basics.errors import InputError, UsageError
from streamconv.basics.memory import Budget, BudgetError
from streamconv.storage import locations, open_if_present
from streamconv.tokenizer import memory_needs
from streamconv.tokenizer.folder import SPM_MODEL, TOKENIZER_JSON, is_tiktoken_file, read_files, without_mark
from streamconv.tokenizer.spm_model import load_processor
from streamconv.tokenizer.tokenizer_json import TokenizerJson

_PART, _MARGIN = 8000, 500  # In characters.
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\n)\S")

_Encode = Callable[[str], list[int]]


class Tokenized(NamedTuple):
    """Plain data, so that the tokenizer can be freed. Llama 3's takes over 150 MiB."""

    ids: MutableSequence[int]  # Without BOS.
    pieces: list[str]  # The whole vocabulary, by id.


def with_sentencepiece(folder: str, text: str, budget: Budget) -> Tokenized | None:
    """None if the folder has no sentencepiece model."""
    file = open_if_present(locations.child(folder, SPM_MODEL))
    if file is None or is_tiktoken_file(file):
        return None
    content = read_files({SPM_MODEL: file}, budget)[SPM_MODEL]
    budget.require(
        memory_needs.to_tokenize_with_sentencepiece(content) + _for_parts(text),
        f"tokenizing with {file.name}",
    )
    processor = load_processor(content, file.name)
    pieces = [processor.id_to_piece(id) for id in range(processor.get_piece_size())]
    return Tokenized(_in_parts(text, processor.encode, budget), pieces)


def with_tokenizer_json(folder: str, text: str, budget: Budget) -> Tokenized | None:
    """None if the folder has no tokenizer.json."""
    file = open_if_present(locations.child(folder, TOKENIZER_JSON))
    if file is None:
        return None
    if not find_spec("tokenizers"):
        raise UsageError(
            f"reading a text with {file.name} needs the extra streamconv[text]. In a clone of streamconv, "
            "run: pip install '.[text]'. Or give token ids with --ids"
        )
    import tokenizers

    try:
        found = TokenizerJson(without_mark(read_files({TOKENIZER_JSON: file}, budget)[TOKENIZER_JSON]))
        needed = memory_needs.to_tokenize_with_library(found, tokenizers.__version__.startswith("0."))
        budget.require(needed + _for_parts(text), f"tokenizing with {file.name}")
        outline = found.read_outline(file.name, budget)
        pieces = _pieces_by_id(found, outline)
        document = found.with_outline(outline | {"truncation": None, "padding": None}).decode()
        del found  # The estimate counts on the file's bytes being freed.
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file.name} is damaged: {error}") from None
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(document)
        encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
        ids = _in_parts(
            text, lambda part: list(map(int, encoder.encode(part, add_special_tokens=False).ids)), budget
        )
    except BudgetError:
        raise
    except Exception as error:  # The library raises plain Exceptions.
        raise InputError(f"the tokenizers library cannot use {file.name}: {str(error)[:200]}") from None
    return Tokenized(ids, pieces)


def _for_parts(text: str) -> int:
    """The memory for one ordinary part, and for the ids."""
    return memory_needs.to_tokenize(min(len(text), _PART + 2 * _MARGIN)) + 4 * len(text)


def _in_parts(text: str, encode: _Encode, budget: Budget) -> MutableSequence[int]:
    ids = array("i")
    for start, stop in pairwise([0, *_cuts(text, encode), len(text)]):
        before = text[max(start - _MARGIN, 0) : start]
        budget.require(memory_needs.to_tokenize(len(before) + stop - start), "tokenizing the text")
        ids.extend(encode(before + text[start:stop])[len(encode(before)) :])
    return ids


def _cuts(text: str, encode: _Encode) -> list[int]:
    cuts, position = [], _PART
    while match := _WORD_END.search(text, position):
        cut = match.start()
        before = encode(text[cut - _MARGIN : cut])
        ends_a_token = encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before
        cuts += [cut] if ends_a_token else []
        position = cut + (_PART if ends_a_token else _MARGIN // 10)
    return cuts


def _pieces_by_id(file: TokenizerJson, outline: dict[str, Any]) -> list[str]:
    pieces = {id: piece for piece, id in file.read_ids().items()}
    pieces.update((token["id"], token["content"]) for token in outline.get("added_tokens") or ())
    return [pieces.get(id, "") for id in range(len(pieces))]
