"""A tokenizer as the files that go into a model folder, with the little that we need to know of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from streamconv.basics.memory import Budget
from streamconv.formats import json_file
from streamconv.tokenizer.chat_template import Templates
from streamconv.tokenizer.config import TokenizerConfig
from streamconv.tokenizer.folder import SPECIAL_TOKENS_MAP, TEMPLATE, TEMPLATE_JSON, TOKENIZER_CONFIG
from streamconv.tokenizer.turns import find_turn_ends, may_write_any
from streamconv.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Tokenizer:
    name: str
    vocabulary: Vocabulary
    added: dict[int, str]  # Tokens that are matched whole in a text. Some are in the vocabulary too.
    roles: dict[str, int | None]  # The id of its bos_token, eos_token and so on. None: it has no such token.
    special: dict[str, int]  # The ids of the tokens that are marked special, and of well-known end tokens.
    inserted: list[int]  # The ids that its tokenizer.json puts around a text, such as BOS and padding.
    listed_ends: list[int]  # The eos_token_id of the model in the tokenizer's folder.
    rows_of_own_model: object  # That model's vocab_size.
    templates: Templates
    contents: dict[str, bytes]  # By file name.
    config: TokenizerConfig  # Written as tokenizer_config.json, unless `contents` has that file.
    inputs: list[str]  # The locations that it was read from.
    notes: tuple[str, ...]  # For the user: each way in which it behaves otherwise than what was read.
    budget: Budget

    @property
    def size(self) -> int:
        """One more than its largest id."""
        return max(self.vocabulary.size, max(self.added, default=0) + 1)

    def with_config(self, config: TokenizerConfig) -> Tokenizer:
        """Drops special_tokens_map.json, which would overrule `config`. What it said is already in there."""
        return replace(self._without_files(TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP), config=config)

    def _without_files(self, *names: str) -> Tokenizer:
        return replace(
            self, contents={name: data for name, data in self.contents.items() if name not in names}
        )

    def with_templates(self, templates: Templates) -> Tokenizer:
        """Every release of transformers reads templates from the config, but a template file would win."""
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        stated = templates["default"] if list(templates) == ["default"] else listed
        changed = self._without_files(TEMPLATE, TEMPLATE_JSON).with_config(
            self.config | {"chat_template": stated}
        )
        return replace(changed, templates=templates)

    def with_padding(self, id: int) -> Tokenizer:
        if self.roles.get("pad_token") == id or id not in self.special.values():
            return self
        text = next(text for text, known in self.special.items() if known == id)
        changed = self.with_config(self.config | {"pad_token": text})
        note = f"the tokenizer now pads with {text}"
        return replace(changed, roles=self.roles | {"pad_token": id}, notes=(*self.notes, note))

    @property
    def turn_ends(self) -> list[int]:
        """The ids with which its chat templates end the model's turn, as far as we can tell."""
        return list(dict.fromkeys(id for ends in self._ends_by_template() for id in ends))

    @property
    def has_unknown_turn_end(self) -> bool:
        """A template that writes no special token but BOS and EOS has no other to end a turn with."""
        usual = (self.roles.get("bos_token"), self.roles.get("eos_token"))
        tokens = [*self.vocabulary.ids.items(), *((text, id) for id, text in self.added.items())]
        others = [text for text, id in tokens if id not in usual and text.strip()]
        return any(
            not ends and may_write_any(template, others)
            for template, ends in zip(self.templates.values(), self._ends_by_template(), strict=True)
        )

    def _ends_by_template(self) -> list[list[int]]:
        eos, bos = self.roles.get("eos_token"), self.roles.get("bos_token")
        listed = [id for id in self.listed_ends if id != bos]  # Early configs list BOS by mistake.
        return [find_turn_ends(text, self.special, eos, listed) for text in self.templates.values()]

    def files(self, context: int) -> dict[str, bytes]:
        """For the folder of a model that has this context length, which a bare vocabulary takes on."""
        config = self.config | {"model_max_length": self.config.get("model_max_length", context)}
        return {TOKENIZER_CONFIG: json_file.serialize(config), **self.contents}
