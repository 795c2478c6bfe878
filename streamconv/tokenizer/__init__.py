"""From a sentencepiece model, a tokenizer.json or a folder to the files that AutoTokenizer loads."""

from __future__ import annotations

import json
from contextlib import closing

from streamconv.errors import InputError
from streamconv.sizes import MIB
from streamconv.storage import is_folder, locations, open_file, read_if_present
from streamconv.tokenizer import from_spm
from streamconv.tokenizer.carried import carry_over
from streamconv.tokenizer.files import SPM_MODEL, TOKENIZER_CONFIG, TOKENIZER_FILES, TOKENIZER_JSON, Tokenizer
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES, load_processor, parse_spm_model

__all__ = ["MAX_TOKENIZER_BYTES", "TOKENIZER_FILES", "Tokenizer", "load_tokenizer"]

MAX_TOKENIZER_BYTES = 32 * MIB  # Llama 3's tokenizer.json is 9 to 17 MB.


def load_tokenizer(location: str) -> Tokenizer:
    if is_folder(location):
        contents = _files_in(location)
        if TOKENIZER_JSON in contents or {SPM_MODEL, TOKENIZER_CONFIG} <= contents.keys():
            return carry_over(contents, location)
        if SPM_MODEL in contents:
            return _from_sentencepiece(contents[SPM_MODEL], locations.child(location, SPM_MODEL))
        raise InputError(f"{location} holds neither {TOKENIZER_JSON} nor {SPM_MODEL}")
    with closing(open_file(location)) as file:
        file_name = locations.base_name(location)
        if not file_name.lower().endswith(".json"):
            return _from_sentencepiece(file.read_whole(MAX_MODEL_BYTES, "a sentencepiece model"), location)
        if file_name != TOKENIZER_JSON:
            return carry_over({TOKENIZER_JSON: file.read_whole(MAX_TOKENIZER_BYTES, "a tokenizer")}, location)
    return carry_over(_files_in(locations.parent(location)), location)


def _files_in(folder: str) -> dict[str, bytes]:
    found = {
        name: read_if_present(locations.child(folder, name), MAX_TOKENIZER_BYTES, "a tokenizer")
        for name in sorted(TOKENIZER_FILES)
    }
    return {name: content for name, content in found.items() if content is not None}


def _from_sentencepiece(content: bytes, name: str) -> Tokenizer:
    model = parse_spm_model(content, name)
    load_processor(content, name)
    try:
        document = from_spm.tokenizer_document(model)
    except ValueError as reason:
        raise InputError(
            f"{name} cannot be written as a tokenizer.json that gives exactly its ids: {reason}. Convert "
            "without a tokenizer and use sentencepiece itself, or give a Hugging Face tokenizer"
        ) from None
    contents = {SPM_MODEL: content, TOKENIZER_JSON: json.dumps(document, ensure_ascii=False).encode()}
    token_ids = {"bos_token_id": model.bos, "eos_token_id": model.eos}
    return Tokenizer(name, len(model.pieces), token_ids, contents, from_spm.config_document(model))
