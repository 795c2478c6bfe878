"""OUTPUT's settings against what SOURCE and the options state.

The options are those given to `verify`, with what OUTPUT's record shows of the others. A setting that they
and SOURCE leave open can only be read from OUTPUT. Both kinds are listed as unchecked.
"""

from __future__ import annotations

import json
from dataclasses import replace

from streamconv.basics.errors import MismatchError, Remedy
from streamconv.conversion.laying_out import Conversion, Format, Target, lay_out
from streamconv.conversion.settle import (
    decide_settings,
    default_dtype,
    refuse_idle_options,
    refuse_misfits,
    refuse_what_transformers_cannot_do,
)
from streamconv.families import FAMILIES, values
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.families.rules import SCORE_HEAD
from streamconv.families.train_script import Values
from streamconv.settings.asking import family_of, settled_model
from streamconv.settings.checks import check_settings, checks_of, every_setting_name, head_settings
from streamconv.settings.decide import OF_SOURCE, decide_family, highest, is_trained_as
from streamconv.settings.facts import (
    ALPHA,
    CONTEXT,
    DERIVED_HEAD_KEYS,
    HEAD_COUNT,
    HEAD_KEYS,
    MODEL_TYPE,
    SAMPLING,
    TIED,
    TOKEN_KEYS,
    VOCAB_SIZE,
    WINDOW,
    Doubt,
    Fact,
    Rank,
    Settings,
    as_typed,
)
from streamconv.settings.options import CheckedOptions
from streamconv.sources.combining import combine
from streamconv.sources.companions import choose_tokenizer
from streamconv.sources.inputs import Inputs
from streamconv.sources.source import Source
from streamconv.tokenizer import TOKENIZER_FILES, Tokenizer
from streamconv.verifying.stored_output import StoredOutput
from streamconv.weights.recipe import Recipe

_SIZES = (VOCAB_SIZE, "hidden_size", "intermediate_size", "num_hidden_layers", *HEAD_KEYS)


def with_recorded_options(options: CheckedOptions, output: StoredOutput) -> CheckedOptions:
    """The record has no paths, so an option that is not repeated is replaced by what it set."""
    record, own = output.record, output.settings
    options = replace(options, adapter=options.adapter or output.format is Format.ADAPTER)
    if record is None:  # Tying only says how the head is stored, and its values are compared either way.
        return replace(
            options, settings={key: own[key] for key in own.keys() & {TIED}} | dict(options.settings)
        )
    keys = [
        key
        for key, option in record.from_options.items()
        if option == "settings" or not getattr(options, option, None)
    ]
    if options.adapter and not all(
        getattr(options, name) for name in {"base", "config", "preset"} & record.options.keys()
    ):
        keys += _SIZES  # An adapter alone does not show them.
    had_metadata = "no_metadata" not in record.options and "metadata" not in record.options
    return replace(
        options,
        settings={key: own[key] for key in keys if key in own} | dict(options.settings),
        no_metadata=options.no_metadata or not (options.metadata or had_metadata),
        text_only=options.text_only or "text_only" in record.options,
        # The conversion has passed these checks of its inputs, or was told to skip them.
        no_diff_check=options.no_diff_check or "no_diff_check" in record.options or not options.base,
        no_weight_check=True,
        allow_small_tokenizer=True,
    )


def compare_settings(
    inputs: Inputs, output: StoredOutput, given: CheckedOptions
) -> tuple[Conversion, list[str]]:
    """Gives the files that OUTPUT should then hold, and the settings that could not be checked.

    `given` are the options of `verify` itself.
    """
    record, target = output.record, Target(output.format, output.contents.location)
    if record and "config" in record.options and not given.config and inputs.base:
        inputs = replace(inputs, config=_without_settings(inputs.base))
    recipe = combine(inputs, _family_if_open(inputs, output))
    refuse_idle_options(given, inputs, recipe, target)
    tokenizer = _tokenizer(inputs, recipe, output)
    stated = decide_settings(inputs, recipe, target, tokenizer)
    settings = _filled_from_output(stated, output, recipe.weights)
    model = settled_model(settings, recipe.weights)
    _refuse_other_values(settings, model, output)
    refuse_misfits(inputs, recipe, settings, model, tokenizer)
    if record is None and output.format is not Format.CHECKPOINT:
        refuse_what_transformers_cannot_do(settings, recipe.weights.family)

    dtype = given.cast_to or default_dtype(recipe, target)
    is_by_default = given.dtype is None or (given.dtype == "keep" and default_dtype(recipe, target))
    if record and is_by_default:  # Before 0.3.0, a merge was not float32 by default.
        dtype = record.dtype
    conversion = lay_out(inputs, recipe, target, settings, model, tokenizer, dtype)
    return conversion, _unchecked(conversion, stated, given)


def _without_settings(base: Source) -> Source:
    """Stands in for a --config that took the base's place in the conversion, and is not repeated."""
    return replace(base, facts=lambda _: [], unread_keys=lambda _: [], config=None, folder=None)


def _tokenizer(inputs: Inputs, recipe: Recipe, output: StoredOutput) -> Tokenizer | None:
    """None if the record shows that OUTPUT has none, or has one from a file that we are not given."""
    record, options = output.record, inputs.options
    is_unknown = record and (
        TOKENIZER_FILES.isdisjoint(record.sha256)
        or not all(getattr(options, name) for name in {"tokenizer", "chat_template"} & record.options.keys())
    )
    if output.format is not Format.FOLDER or (is_unknown and not options.tokenizer):
        return None
    return choose_tokenizer(inputs, recipe, "")[0]


def _family_if_open(inputs: Inputs, output: StoredOutput) -> Fact | None:
    """OUTPUT's, if nothing names one but the trainer, which may have trained a relative of its own family."""
    own, facts = output.settings.get(MODEL_TYPE), inputs.facts(None)
    if not isinstance(own, str) or any(fact.rank in (Rank.USER, Rank.SOURCE) for fact in facts):
        return None
    of_output, named = Fact(MODEL_TYPE, own, Rank.DEFAULT, "OUTPUT"), decide_family(facts)
    return of_output if named is None or is_trained_as(family_of(of_output), family_of(named)) else None


def _filled_from_output(stated: Settings, output: StoredOutput, weights: Weights) -> Settings:
    """`stated`, with OUTPUT's value for each setting that is open."""
    family, settings = weights.family, dict(stated)
    try:
        own = check_settings(
            family,
            {
                key: value
                for key, value in output.settings.items()
                if key in checks_of(family) and key != MODEL_TYPE
            },
        )
        if ALPHA in stated and ALPHA in output.settings:
            own[ALPHA] = values.positive(output.settings[ALPHA])
        taken = {key: value for key, value in own.items() if _is_open(key, value, stated)}
        if HEAD_COUNT in taken:
            taken |= head_settings({HEAD_COUNT: taken[HEAD_COUNT]}, weights.sizes)
    except ValueError as error:
        raise MismatchError(f"OUTPUT does not fit SOURCE: {error}") from None
    return settings | {key: Fact(key, value, Rank.DEFAULT, "OUTPUT") for key, value in taken.items()}


def _is_open(key: str, own: object, stated: Settings) -> bool:
    fact, context = stated.get(key), stated[CONTEXT]
    if fact and isinstance(fact.value, Doubt):
        return key == ALPHA or (fact.value.allows(own) and not fact.value.is_dispute)
    if key == TIED:  # A tied model may be stored with its embedding again as the head.
        return own is False and not stated[TIED].is_typed
    if (
        key == WINDOW
        and isinstance(own, int)
        and context.rank in OF_SOURCE
        and isinstance(context.value, int)
    ):
        return own >= context.value and stated[WINDOW].rank is Rank.DEFAULT  # Or it was trained past it.
    return fact is None or fact.rank in (Rank.ASSUMED, Rank.DEFAULT)


def _refuse_other_values(settings: Settings, expected: Model, output: StoredOutput) -> None:
    """By what the config means, since another tool may have written it."""
    found, config = output.model, output.contents.config
    if found is None or config is None:
        return
    keys = [
        key for key in expected.specs() if expected.is_in_config(key) or output.format is Format.CHECKPOINT
    ]
    for key in (MODEL_TYPE, *keys):
        ours, theirs = getattr(expected, key), getattr(found, key)
        if not are_equal(key, ours, theirs):
            fact = settings.get(key, settings[MODEL_TYPE])
            giver = "the conversion" if fact.is_typed else f"SOURCE ({fact.origin})"
            raise difference(config.origin, expected.config_name(key), theirs, giver, ours)
    if output.format is Format.FOLDER:
        _refuse_another_head(expected, config.document)


def difference(file: str, key: str, found: object, giver: str, expected: object) -> MismatchError:
    theirs, ours = (json.dumps(value)[:200] for value in (found, expected))
    error = MismatchError(f"OUTPUT's {file} has {theirs} for {key[:200]}, where {giver} gives {ours}")
    if key in (*every_setting_name(), *SAMPLING):
        error.add(f"If OUTPUT's value is the one you want, pass {Remedy({key: as_typed(found)}).spelled({})}")
    return error


def are_equal(key: str, one: object, other: object) -> bool:
    if key in TOKEN_KEYS:  # The order of the end tokens does not matter, nor whether one stands in a list.
        one, other = (sorted(map(str, ids if isinstance(ids, list) else [ids])) for ids in (one, other))
    return one == other


def _refuse_another_head(model: Model, config: Values) -> None:
    """Loaders build the head from these keys, whatever the tensors are."""
    stated, labels = config.get("architectures") or [], config.get("id2label")
    if stated != model.architectures and stated in [[name] for name in model.heads()]:
        raise MismatchError(
            f"OUTPUT's config.json names a {stated[0]}, where {model.architectures[0]} is expected"
        )
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
    if model.head == SCORE_HEAD and count != 1:
        raise MismatchError("OUTPUT's config.json lacks the one label in id2label that a score head needs")


def _unchecked(conversion: Conversion, stated: Settings, given: CheckedOptions) -> list[str]:
    """The settings that would be otherwise, or unknown, without OUTPUT's word.

    A typed value that came from the record is one of them, unless SOURCE or `given` says the same.
    """
    family = conversion.recipe.weights.family
    facts = [*replace(conversion.inputs, options=given).facts(family), *conversion.recipe.facts]
    known = {key: highest(facts, key) if fact.is_typed else fact for key, fact in stated.items()}
    known[MODEL_TYPE] = decide_family(facts) or Fact(
        MODEL_TYPE, FAMILIES[0].model_type, Rank.DEFAULT, "default"
    )
    without_output = {key: fact.value for key, fact in known.items() if fact}
    return [
        family.config_name(key)
        for key, fact in conversion.settings.items()
        if key not in (*DERIVED_HEAD_KEYS, TIED) and fact.value != without_output.get(key)
    ]
