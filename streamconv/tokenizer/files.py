"""A tokenizer as the files that go into a model folder, with the little that we need to know of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.formats import json_file
from streamconv.tokenizer.chat_template import Templates, config_with_templates
from streamconv.tokenizer.classes import with_default_tokens
from streamconv.tokenizer.config import AddedTokens, TokenizerConfig, also_special, with_named_tokens
from streamconv.tokenizer.folder import SPECIAL_TOKENS_MAP, TEKKEN, TEMPLATE, TEMPLATE_JSON, TOKENIZER_CONFIG
from streamconv.tokenizer.turns import find_turn_ends, may_write_any
from streamconv.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Tokenizer:
    name: str
    vocabulary: Vocabulary
    added: dict[int, str]  # Tokens that are matched whole in a text. Some are in the vocabulary too.
    stated_added: AddedTokens  # Those that its files list. Any other is added because its config names it.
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
        return replace(self.without_files(TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP), config=config)

    def without_files(self, *names: str) -> Tokenizer:
        return replace(
            self, contents={name: data for name, data in self.contents.items() if name not in names}
        )

    def with_templates(self, templates: Templates) -> Tokenizer:
        """In place of its own, whose files would win over the config."""
        changed = self._asked_for(config_with_templates(self.config, templates))
        return replace(changed.without_files(TEMPLATE, TEMPLATE_JSON), templates=templates)

    def _asked_for(self, config: TokenizerConfig, *notes: str) -> Tokenizer:
        """Where mistral-common is installed, transformers 5 reads tekken.json and ignores the config."""
        if TEKKEN in self.contents:
            notes += (f"{TEKKEN} is left out, as transformers would prefer it to the changed tokenizer",)
        return replace(self.without_files(TEKKEN).with_config(config), notes=(*self.notes, *notes))

    def with_padding(self, id: int | None) -> Tokenizer:
        """None removes the padding token. Every text keeps its ids, or this raises InputError."""
        former = self.roles.get("pad_token")
        if id == former:
            return self
        text = None if id is None else self.added.get(id)
        config = self.config | {"pad_token": text}
        if former in self.added and former not in self.stated_added:  # Only its role made it a token.
            config = also_special(config, [self.added[former]])
        added = with_named_tokens(self.stated_added, with_default_tokens(config, {}), self.vocabulary)
        keeps_ids = self.added == {other: token["content"] for other, token in added.items()}
        if id is not None and text is None:
            raise InputError(
                f"pad_token_id {id} is not a special or an added token of the tokenizer {self.name}. "
                "transformers would cut a padding token out of every text that holds it, which changes the "
                "text's ids. Choose a special token with --set pad_token_id=N"
            )
        if not keeps_ids:
            raise InputError(
                f"another padding token would change the ids of the tokens that the config of {self.name} "
                "adds by naming them. Load and save that tokenizer with transformers, which fixes those ids"
            )
        note = f"the tokenizer now pads with {text}" if text else "the tokenizer now has no padding token"
        return replace(self._asked_for(config, note), roles=self.roles | {"pad_token": id})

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
