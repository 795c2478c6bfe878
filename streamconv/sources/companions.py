"""What goes into a model folder beside the weights and their config: a tokenizer and a generation config."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamconv.basics.errors import InputError, UsageError
from streamconv.basics.memory import Budget, BudgetError
from streamconv.formats import hf_folder, json_file
from streamconv.settings import tokens
from streamconv.settings.decide import tokenizer_origin
from streamconv.settings.facts import Claim, Origin, Party
from streamconv.settings.generation import Generation, generation_keys
from streamconv.settings.hf_config import Config
from streamconv.settings.of_base import attributed_to_base
from streamconv.settings.options import CheckedOptions
from streamconv.sources.parts import Parts
from streamconv.sources.source import Source
from streamconv.storage import is_folder, locations, open_if_present
from streamconv.tokenizer import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Tokenizer,
    UnsupportedTokenizerError,
    fit_to_embedding,
    has_tokenizer,
    load_tokenizer,
    loads_in_trainers,
)
from streamconv.tokenizer.chat_template import read_templates
from streamconv.tokenizer.fitting import MOST_UNUSED_ROWS

_OF_SOURCE = Origin(Party.SOURCE, hf_folder.GENERATION_CONFIG)


@dataclass(frozen=True)
class Companions:
    tokenizer: Tokenizer | None = None
    tokenizer_came_with: Source | None = None  # The source or the base, if it is that one's own.
    generations: tuple[Generation, ...] = ()  # The source's first.
    inputs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def with_token_claims(self, claims: Sequence[Claim], parts: Parts) -> list[Claim]:
        weights = parts.terms.weights
        claims = [*(tokens.generation_claim(each, weights, claims) for each in self.generations), *claims]
        if self.tokenizer:
            belongs_to_source = (
                self.tokenizer_came_with is parts.source and not parts.terms.weights_are_from_base
            )
            claims.append(tokens.tokenizer_claim(self.tokenizer, tokenizer_origin(belongs_to_source), claims))
        return claims


def holder_of_tokenizer(parts: Parts) -> Source | None:
    """The source if it has a tokenizer, or else the base."""
    for model in (parts.source, parts.base):
        if (
            model
            and model.folder
            and has_tokenizer(hf_folder.file_names(model.folder, also=VOCABULARY_FILES))
        ):
            return model
    return None


def _files_without_vocabulary(source: Source) -> list[str]:
    names = hf_folder.file_names(source.folder, also=TOKENIZER_FILES) if source.folder else []
    return [] if has_tokenizer(names) else sorted(TOKENIZER_FILES.intersection(names))


def read_companions(
    parts: Parts,
    vocab: int,
    options: CheckedOptions,
    output_with_tokenizer: str | None,
    budget: Budget,
    takes_tokenizer: bool,
) -> Companions:
    """`output_with_tokenizer` is OUTPUT, if that already holds a tokenizer."""
    tokenizer, holder, notes = None, None, []

    def fitted(location: str, stays: bool = False, may_be_small: bool = False) -> Tokenizer:
        loaded = load_tokenizer(location, budget, stays)
        # Rows that this very command adds are no sign of a wrong tokenizer.
        fits_stored_rows = loaded.size + MOST_UNUSED_ROWS >= parts.terms.weights.sizes.vocab
        return fit_to_embedding(
            loaded, vocab, may_be_small or fits_stored_rows or options.allow_small_tokenizer
        )

    if options.tokenizer:
        tokenizer = fitted(
            options.tokenizer,
            bool(output_with_tokenizer and locations.is_same_file(options.tokenizer, output_with_tokenizer)),
        )
    elif takes_tokenizer and (holder := holder_of_tokenizer(parts)):
        try:
            tokenizer = fitted(holder.location, may_be_small=holder is parts.source)
        except UnsupportedTokenizerError as error:
            notes.append(f"a tokenizer is left behind: {error}")
    if options.chat_template:
        if tokenizer is None:
            raise UsageError("--chat-template needs a tokenizer; give one with --tokenizer or --base")
        tokenizer, holder = tokenizer.with_templates(read_templates(options.chat_template, budget)), None
    elif (
        takes_tokenizer
        and not options.tokenizer
        and holder is not parts.source
        and (loose := _files_without_vocabulary(parts.source))
    ):
        told = f"{parts.source.name} has {', '.join(loose)} but no vocabulary"
        if tokenizer:
            raise InputError(
                f"{told}, so it is open which tokenizer and template the model needs. Give its template with "
                "--chat-template, or a whole tokenizer with --tokenizer"
            )
        notes.append(f"a tokenizer is left behind: {told}")
    if output_with_tokenizer and tokenizer is None:
        try:
            tokenizer, holder = fitted(output_with_tokenizer, stays=True), None
        except InputError as error:
            error.add("It would stay in OUTPUT; remove it, or replace it with --tokenizer and --overwrite")
            raise
        notes.append("OUTPUT keeps its tokenizer, which gives BOS and EOS; --tokenizer would replace it")

    generations = tuple(_generations(parts, options, budget))
    inputs = [*(tokenizer.inputs if tokenizer else ()), options.chat_template]
    inputs += [each.location for each in generations]
    return Companions(
        tokenizer, holder if tokenizer else None, generations, tuple(filter(None, inputs)), tuple(notes)
    )


def tokenizer_for_trainers(parts: Parts, vocab: int, budget: Budget) -> Companions:
    """Empty where the trainers can load the source's or the base's own tokenizer as it is."""
    holder = holder_of_tokenizer(parts)
    try:
        if holder is None or loads_in_trainers(holder.location, budget):
            return Companions()
        tokenizer = fit_to_embedding(load_tokenizer(holder.location, budget), vocab, allow_small=True)
    except (InputError, BudgetError) as error:  # The checkpoint is right without it.
        return Companions(notes=(f"no tokenizer is written for the trainers: {error}",))
    return Companions(tokenizer, holder, inputs=tuple(tokenizer.inputs))


def _generations(parts: Parts, options: CheckedOptions, budget: Budget) -> Iterator[Generation]:
    """As in transformers, the keys of a config.json stand in where a folder has no generation config."""
    source, base = parts.source, parts.base
    places: list[tuple[str | None, object, Origin]] = []
    if source.folder:
        places.append((source.location, source.config, source.config.origin if source.config else _OF_SOURCE))
    if options.config and parts.config:
        places.append(
            (options.config if is_folder(options.config) else None, parts.config, parts.config.origin)
        )
    elif base and base.folder and base.config in parts.configs and base.config:
        places.append((base.location, base.config, attributed_to_base(base.config.origin)))
    for folder, config, origin in places:
        own = None
        if folder and (file := open_if_present(locations.child(folder, hf_folder.GENERATION_CONFIG))):
            yield (own := Generation(file.name, origin, json_file.read_object(file, budget), file.location))
        if isinstance(config, Config) and not config.is_trainer_config and (not own or own.follows_config):
            yield Generation(config.name, origin, generation_keys(config.document))
