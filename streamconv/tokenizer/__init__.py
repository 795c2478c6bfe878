"""From a tokenizer.model, a tokenizer.json or a folder to the files that AutoTokenizer loads."""

from __future__ import annotations

from streamconv.tokenizer.assemble import load_tokenizer
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.fitting import fit_to_embedding
from streamconv.tokenizer.folder import (
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    UnsupportedTokenizerError,
    folder_beside,
    has_tokenizer,
)
from streamconv.tokenizer.old_release import loads_in_trainers

__all__ = [
    "TEMPLATE_FOLDER",
    "TOKENIZER_FILES",
    "VOCABULARY_FILES",
    "Tokenizer",
    "UnsupportedTokenizerError",
    "fit_to_embedding",
    "folder_beside",
    "has_tokenizer",
    "load_tokenizer",
    "loads_in_trainers",
]
