"""Text to ids and back, with the tokenizer that a model folder holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from streamconv.errors import InputError
from streamconv.storage import locations, read_if_present
from streamconv.tokenizer import MAX_TOKENIZER_BYTES
from streamconv.tokenizer.files import SPM_MODEL, TOKENIZER_JSON
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES, load_processor, parse_spm_model


@dataclass(frozen=True)
class TextCodec:
    encode: Callable[[str], list[int]]  # Adds no BOS.
    piece: Callable[[int], str | None]


def load_codec(folder: str) -> TextCodec | None:
    """None if the folder has no tokenizer that can be used here."""
    content = read_if_present(locations.child(folder, SPM_MODEL), MAX_MODEL_BYTES, "a sentencepiece model")
    if content is not None:
        pieces = parse_spm_model(content, SPM_MODEL).pieces
        processor = load_processor(content, SPM_MODEL)
        return TextCodec(processor.encode, lambda id: pieces[id].text if id < len(pieces) else None)
    if not find_spec("tokenizers"):
        return None
    content = read_if_present(locations.child(folder, TOKENIZER_JSON), MAX_TOKENIZER_BYTES, "a tokenizer")
    if content is None:
        return None
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except ValueError as error:
        raise InputError(f"{TOKENIZER_JSON} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return TextCodec(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.id_to_token)
