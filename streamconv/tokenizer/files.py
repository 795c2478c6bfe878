"""A tokenizer as the files that go into a model folder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from streamconv.formats import json_file

SPM_MODEL = "tokenizer.model"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")

TOKENIZER_FILES = frozenset(
    (
        SPM_MODEL,
        TOKENIZER_JSON,
        TOKENIZER_CONFIG,
        SPECIAL_TOKENS_MAP,
        ADDED_TOKENS,
        "vocab.json",
        "merges.txt",
    )
).union(_TEMPLATE_FILES)


@dataclass(frozen=True)
class Tokenizer:
    name: str
    size: int  # One more than its largest id.
    token_ids: dict[str, int | None]  # bos_token_id and eos_token_id, where it has a say.
    contents: dict[str, bytes]
    config: dict[str, Any]  # Written by us unless `contents` has it.

    def files(self, context: int, chat_template: str | None) -> dict[str, bytes]:
        files, config = dict(self.contents), dict(self.config)
        if TOKENIZER_CONFIG not in files:
            config["model_max_length"] = context
        if chat_template is not None:
            # Every release of transformers reads it from the config, but a template file would win.
            config["chat_template"] = chat_template
            for name in (TOKENIZER_CONFIG, *_TEMPLATE_FILES):
                files.pop(name, None)
        return {TOKENIZER_CONFIG: json_file.serialize(config), **files}
