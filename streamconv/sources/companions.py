"""The tokenizer that goes along with the weights. Each function also gives notes on one that cannot."""

from __future__ import annotations

from streamconv.basics.errors import InputError, UsageError
from streamconv.formats import hf_folder
from streamconv.settings.decide import decide_vocabulary
from streamconv.settings.typed import typed_facts
from streamconv.sources.inputs import Inputs
from streamconv.storage import locations, open_folder
from streamconv.tokenizer import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Tokenizer,
    UnsupportedTokenizerError,
    fit_to_embedding,
    load_tokenizer,
    loads_in_trainers,
)
from streamconv.tokenizer.chat_template import read_templates
from streamconv.tokenizer.fitting import MOST_UNUSED_ROWS
from streamconv.weights.recipe import Recipe


def choose_tokenizer(inputs: Inputs, recipe: Recipe, output: str) -> tuple[Tokenizer | None, list[str]]:
    """For a model's folder: that of --tokenizer, of SOURCE or of the base, or else the one in `output`."""
    options, source, holder = inputs.options, inputs.source, inputs.tokenizer_holder
    vocab = decide_vocabulary(typed_facts(options, recipe.weights.family), recipe.weights).value
    tokenizer, notes = None, []

    def fitted(location: str) -> Tokenizer:
        is_in_output = bool(output) and locations.is_same_file(location, output)
        loaded = load_tokenizer(location, inputs.budget, stays=is_in_output)
        # Rows that this very command adds are no sign of a wrong tokenizer.
        fits_stored_rows = loaded.size + MOST_UNUSED_ROWS >= recipe.weights.sizes.vocab
        return fit_to_embedding(
            loaded, vocab, holder is source or fits_stored_rows or options.allow_small_tokenizer
        )

    if options.tokenizer:
        tokenizer = fitted(options.tokenizer)
    elif holder:
        try:
            tokenizer = fitted(holder.location)
        except UnsupportedTokenizerError as error:
            notes.append(f"a tokenizer is left behind: {error}")
    if options.chat_template:
        if tokenizer is None:
            raise UsageError("--chat-template needs a tokenizer; give one with --tokenizer or --base")
        return tokenizer.with_templates(read_templates(options.chat_template, inputs.budget)), notes

    if source.folder and holder is not source and not options.tokenizer:
        loose = sorted(TOKENIZER_FILES.intersection(hf_folder.file_names(source.folder, TOKENIZER_FILES)))
        told = f"{source.name} has {', '.join(loose)} but no vocabulary"
        if loose and tokenizer:
            raise InputError(
                f"{told}, so it is open which tokenizer and template the model needs. Give its template with "
                "--chat-template, or a whole tokenizer with --tokenizer"
            )
        notes += [f"a tokenizer is left behind: {told}"] * bool(loose)
    if tokenizer is None and output and not VOCABULARY_FILES.isdisjoint(open_folder(output).files()):
        try:
            tokenizer = fitted(output)
        except InputError as error:
            error.add("It would stay in OUTPUT; remove it, or replace it with --tokenizer and --overwrite")
            raise
        notes.append("OUTPUT keeps its tokenizer, which gives BOS and EOS")
    return tokenizer, notes


def tokenizer_for_trainers(inputs: Inputs, vocab: int) -> tuple[Tokenizer | None, list[str]]:
    """None where the trainers can load the source's or the base's own tokenizer as it is."""
    holder, budget = inputs.tokenizer_holder, inputs.budget
    try:
        if holder is None or loads_in_trainers(holder.location, budget):
            return None, []
        loaded = load_tokenizer(holder.location, budget, for_trainers=True)
        return fit_to_embedding(loaded, vocab, allow_small=True), []
    except InputError as error:  # The checkpoint is right without it.
        return None, [f"no tokenizer is written for the trainers: {error}"]
