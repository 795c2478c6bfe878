"""A tokenizer as the files that go into a model folder, with the little that we need to know of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from streamconv.formats import json_file
from streamconv.tokenizer.chat_template import Templates, turn_ends
from streamconv.tokenizer.folder import SPECIAL_TOKENS_MAP, TEMPLATE, TEMPLATE_JSON, TOKENIZER_CONFIG


@dataclass(frozen=True)
class Tokenizer:
    name: str
    size: int  # One more than its largest id.
    roles: dict[str, int | None]  # The id of its bos_token, eos_token and so on, where it has a say.
    special: dict[str, int]
    listed_ends: list[int]  # The end tokens in the configs beside it.
    templates: Templates
    contents: dict[str, bytes]
    config: dict[str, Any]  # Written by us unless `contents` has it.
    inputs: list[str]

    def with_config(self, **changes: Any) -> Tokenizer:
        """`config` holds what the map of special tokens said, and that file would overrule a change."""
        contents = {
            name: data
            for name, data in self.contents.items()
            if name not in (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP)
        }
        return replace(self, contents=contents, config=self.config | changes)

    def with_templates(self, templates: Templates) -> Tokenizer:
        """Every release of transformers reads them from the config, but a template file would win."""
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        changed = self.with_config(
            chat_template=templates["default"] if [*templates] == ["default"] else listed
        )
        contents = {
            name: data for name, data in changed.contents.items() if name not in (TEMPLATE, TEMPLATE_JSON)
        }
        return replace(changed, contents=contents, templates=templates)

    def with_padding(self, id: int) -> Tokenizer:
        if self.roles.get("pad_token") == id:
            return self
        text = next(text for text, known in self.special.items() if known == id)
        return replace(self.with_config(pad_token=text), roles=self.roles | {"pad_token": id})

    @property
    def turn_ends(self) -> list[int]:
        return [
            self.special[text]
            for template in self.templates.values()
            for text in turn_ends(template, self.special)
        ]

    def files(self, context: int) -> dict[str, bytes]:
        config = self.config | {"model_max_length": self.config.get("model_max_length", context)}
        return {TOKENIZER_CONFIG: json_file.serialize(config), **self.contents}
