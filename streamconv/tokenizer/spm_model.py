"""A sentencepiece model. The library hides piece types and normalizer settings, so we read the file."""

from __future__ import annotations

import math
import re
import struct
from array import array
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from streamconv.basics.errors import InputError
from streamconv.basics.sizes import MIB
from streamconv.formats.protobuf import fields

MAX_MODEL_BYTES = 8 * MIB  # LLaMA's is 0.5 MB, and one with 256,000 pieces is 4 MB.
MAX_FIELDS = 300_000  # Nearly all of them are pieces.
MAX_PIECE_LENGTH = 512  # The most that sentencepiece's trainer allows.

_TIKTOKEN = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* 0\r?\n")  # A token in base64, and its id.
_ALGORITHMS = {1: "unigram", 2: "BPE", 3: "word", 4: "character"}

T = TypeVar("T", int, bytes)


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class SpmModel:
    file_size: int
    # Three columns take a third of the memory of an object for each piece.
    pieces: list[str]
    scores: array[float]
    kinds: bytes
    algorithm: str
    byte_fallback: bool
    whitespace_as_suffix: bool
    charsmap: bytes
    dummy_prefix: bool
    remove_extra_whitespace: bool
    escape_whitespace: bool
    has_denormalizer: bool
    bos: int | None
    eos: int | None
    pad: int | None

    def texts(self, *kinds: Kind) -> list[str]:
        return [text for text, kind in zip(self.pieces, self.kinds, strict=True) if kind in kinds]


def _get(message: dict[int, int | bytes], number: int, default: T) -> T:
    value = message.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"field {number} has the wrong type")
    return value


def _piece(message: int | bytes) -> tuple[str, float, Kind]:
    if not isinstance(message, bytes):
        raise ValueError("a piece has the wrong type")
    piece = dict(fields(message))
    (score,) = struct.unpack("<f", _get(piece, 2, bytes(4)))
    text = _get(piece, 1, b"").decode()
    if len(text) > MAX_PIECE_LENGTH or math.isnan(score):
        raise ValueError(f"a piece has no score or is over the limit of {MAX_PIECE_LENGTH} characters")
    return text, score, Kind(_get(piece, 3, Kind.NORMAL.value))


def is_tiktoken(head: bytes) -> bool:
    """Llama 3's tokenizer has this other format under the same name, tokenizer.model."""
    return bool(_TIKTOKEN.match(head))


def load_processor(content: bytes, name: str) -> Any:
    import sentencepiece  # Most commands have no tokenizer, and need not wait for the import.

    try:
        return sentencepiece.SentencePieceProcessor(model_proto=content)
    except (RuntimeError, ValueError, OSError):
        raise InputError(f"sentencepiece cannot load {name}. Copy or download it again") from None


def parse_spm_model(content: bytes, name: str) -> SpmModel:
    try:
        pieces, scores, kinds, sections = [], array("f"), bytearray(), {}
        for count, (number, value) in enumerate(fields(content)):
            if count > MAX_FIELDS:
                raise ValueError(f"it is over the limit of {MAX_FIELDS:,} pieces")
            if number == 1:
                text, score, piece_kind = _piece(value)
                pieces.append(text)
                scores.append(score)
                kinds.append(piece_kind)
            else:
                sections[number] = value
        if not pieces or not {2, 3} <= sections.keys():
            raise ValueError("its pieces or its settings are missing")
        trainer, normalizer, denormalizer = (
            dict(fields(_get(sections, number, b""))) for number in (2, 3, 5)
        )
        # BOS, EOS and padding are the control pieces that have these names.
        controls = {text.encode(): id for id, text in enumerate(pieces) if kinds[id] == Kind.CONTROL}
        return SpmModel(
            len(content),
            pieces,
            scores,
            bytes(kinds),
            algorithm=_ALGORITHMS.get(_get(trainer, 3, 1), "unknown"),
            byte_fallback=bool(_get(trainer, 35, 0)),
            whitespace_as_suffix=bool(_get(trainer, 24, 0)),
            charsmap=_get(normalizer, 2, b""),
            dummy_prefix=bool(_get(normalizer, 3, 1)),
            remove_extra_whitespace=bool(_get(normalizer, 4, 1)),
            escape_whitespace=bool(_get(normalizer, 5, 1)),
            has_denormalizer=bool(_get(denormalizer, 2, b"")),
            bos=controls.get(_get(trainer, 46, b"<s>")),
            eos=controls.get(_get(trainer, 47, b"</s>")),
            pad=controls.get(_get(trainer, 48, b"<pad>")),
        )
    except (ValueError, struct.error) as error:
        raise InputError(
            f"{name} is not a sound sentencepiece model ({error}). Give the tokenizer.model that the model "
            "was trained with, or a Hugging Face tokenizer's folder"
        ) from None
