"""A tokenizer as the files that go into a model folder, with the little that we need to know of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from streamconv.formats import json_file
from streamconv.tokenizer.chat_template import Templates
from streamconv.tokenizer.folder import SPECIAL_TOKENS_MAP, TEMPLATE, TEMPLATE_JSON, TOKENIZER_CONFIG
from streamconv.tokenizer.turns import find_turn_ends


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
        """The ids with which its chat templates end the model's turn, as far as we can tell."""
        return list(dict.fromkeys(id for ends in self._ends_by_template() for id in ends))

    @property
    def has_unknown_turn_end(self) -> bool:
        return not all(self._ends_by_template())

    def _ends_by_template(self) -> list[list[int]]:
        eos, bos = self.roles.get("eos_token"), self.roles.get("bos_token")
        listed = [id for id in self.listed_ends if id != bos]  # Early configs list BOS by mistake.
        return [find_turn_ends(text, self.special, eos, listed) for text in self.templates.values()]

    def files(self, context: int) -> dict[str, bytes]:
        config = self.config | {"model_max_length": self.config.get("model_max_length", context)}
        return {TOKENIZER_CONFIG: json_file.serialize(config), **self.contents}
