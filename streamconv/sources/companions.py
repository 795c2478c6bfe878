"""What goes into a model folder beside the weights and their config: a tokenizer and a generation config."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from streamconv.basics.errors import InputError, UsageError
from streamconv.basics.memory import Budget
from streamconv.families.train_script import Values
from streamconv.formats import hf_folder, json_file
from streamconv.settings import tokens
from streamconv.settings.claims import Claim, Origin
from streamconv.settings.of_base import as_the_bases
from streamconv.settings.options import CheckedOptions
from streamconv.settings.precedence import tokenizer_origin
from streamconv.sources.parts import FROM_CONFIG, Parts
from streamconv.storage import File, is_folder, locations, open_if_present
from streamconv.tokenizer import (
    VOCABULARY_FILES,
    Tokenizer,
    UnsupportedTokenizerError,
    fit_to_embedding,
    has_tokenizer,
    load_tokenizer,
)
from streamconv.tokenizer.chat_template import read_templates


@dataclass(frozen=True)
class Companions:
    tokenizer: Tokenizer | None = None
    tokenizer_came_along: bool = False
    generation_config: Values = field(default_factory=dict)
    generation_origin: Origin = FROM_CONFIG  # That of the config.json beside it.
    inputs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def with_token_claims(self, claims: Sequence[Claim]) -> list[Claim]:
        claims = [tokens.generation_claim(self.generation_config, self.generation_origin, claims), *claims]
        if self.tokenizer:
            claims.append(
                tokens.tokenizer_claim(self.tokenizer, tokenizer_origin(self.tokenizer_came_along), claims)
            )
        return claims


def read_companions(
    parts: Parts, options: CheckedOptions, staying: str | None, budget: Budget, takes_tokenizer: bool
) -> Companions:
    """`staying` is OUTPUT, if that already holds a tokenizer."""
    vocab, folder, notes = parts.weights.sizes.vocab, parts.source.folder, []
    tokenizer, is_own = None, False
    if options.tokenizer:
        stays = bool(staying and locations.is_same_file(options.tokenizer, staying))
        tokenizer = fit_to_embedding(
            load_tokenizer(options.tokenizer, budget, stays), vocab, options.allow_small_tokenizer
        )
    elif takes_tokenizer and folder and has_tokenizer(hf_folder.file_names(folder, also=VOCABULARY_FILES)):
        try:
            tokenizer, is_own = fit_to_embedding(load_tokenizer(folder.location, budget), vocab, True), True
        except UnsupportedTokenizerError as error:
            notes.append(f"SOURCE's tokenizer is left behind: {error}")
    if options.chat_template:
        if tokenizer is None:
            raise UsageError("--chat-template needs --tokenizer, whose config holds the template")
        tokenizer, is_own = tokenizer.with_templates(read_templates(options.chat_template, budget)), False
    if staying and tokenizer is None:
        tokenizer = _staying_tokenizer(staying, vocab, options, budget)
        notes.append("OUTPUT keeps its tokenizer, which gives BOS and EOS; --tokenizer would replace it")

    file, origin = _generation_config(parts, options)
    inputs = [*(tokenizer.inputs if tokenizer else ()), options.chat_template, file and file.location]
    return Companions(
        tokenizer,
        is_own,
        json_file.read_object(file, budget) if file else {},
        origin,
        tuple(location for location in inputs if isinstance(location, str)),
        tuple(notes),
    )


def _staying_tokenizer(output: str, vocab: int, options: CheckedOptions, budget: Budget) -> Tokenizer:
    try:
        return fit_to_embedding(
            load_tokenizer(output, budget, stays=True), vocab, options.allow_small_tokenizer
        )
    except InputError as error:
        error.add(
            "That tokenizer would stay in OUTPUT; remove it, or replace it with --tokenizer and --overwrite"
        )
        raise


def _generation_config(parts: Parts, options: CheckedOptions) -> tuple[File | None, Origin]:
    """The source's own, or else the base model's."""
    places: list[tuple[str, Origin]] = []
    if parts.source.folder and parts.source.config:
        places.append((parts.source.location, parts.source.config.origin))
    if options.config:
        places += [(options.config, FROM_CONFIG)] if is_folder(options.config) else []
    elif parts.described and parts.described.folder and parts.described.config:
        places.append((parts.described.location, as_the_bases(parts.described.config.origin)))
    for folder, origin in places:
        if file := open_if_present(locations.child(folder, hf_folder.GENERATION_CONFIG)):
            return file, origin
    return None, FROM_CONFIG
