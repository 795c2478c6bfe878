"""From a sentencepiece model, a tokenizer.json or a folder to the files that AutoTokenizer loads."""

from __future__ import annotations

from streamconv.tokenizer.assemble import load_tokenizer
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.folder import TEMPLATE_FOLDER, TOKENIZER_FILES, VOCABULARY_FILES

__all__ = ["TEMPLATE_FOLDER", "TOKENIZER_FILES", "VOCABULARY_FILES", "Tokenizer", "load_tokenizer"]
