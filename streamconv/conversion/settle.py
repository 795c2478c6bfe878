"""A conversion, settled from top to bottom before a byte is written.

    source + options --read_parts--> Parts --settle--> Conversion

`convert` and `to-easylm` write a `Conversion`, `inspect` describes it, and `verify` compares it with
what was written. Any source can become any target.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError, Remedy, SettingError, UsageError
from streamconv.basics.memory import Budget
from streamconv.conversion.record import RECORD, Record, make_record
from streamconv.engine.compare import Pair, differences
from streamconv.engine.plan import Ingredients, Plan, Tensor, plan_adapter, plan_checkpoint, plan_folder
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD
from streamconv.formats import hf_folder, json_file
from streamconv.formats.layout import Entry
from streamconv.settings import generation, hf_config, tokens
from streamconv.settings.decide import is_chosen, ranked, refuse_relabelled_layout
from streamconv.settings.facts import (
    ALPHA,
    CONTEXT,
    EOS,
    PAD,
    SAMPLING,
    TIED,
    VOCAB_SIZE,
    Claim,
    Decision,
    Origin,
    Party,
    as_typed,
)
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.settings.options import CheckedOptions
from streamconv.settings.questions import refuse_unanswered
from streamconv.settings.resolve import Decisions, decide_settings, prepare_claims
from streamconv.settings.vocabulary import decide_vocabulary
from streamconv.sources.companions import Companions, read_companions, tokenizer_for_trainers
from streamconv.sources.parts import Parts
from streamconv.sources.readers import json_beside
from streamconv.storage import File, locations
from streamconv.tokenizer import Tokenizer, folder_beside
from streamconv.weights import lora, peft, rotary_pattern
from streamconv.weights.embedding_signs import refuse_foreign_tokenizer

CUT_TO_WINDOW = Origin(Party.DEFAULT, "cut to the sliding window")
UNTIED_BY_ADAPTER = Origin(Party.SHAPES, "untied by the adapter")


class Format(Enum):
    FOLDER = auto()
    ADAPTER = auto()  # A folder for PEFT.
    CHECKPOINT = auto()


@dataclass(frozen=True)
class Target:
    format: Format
    location: str
    streaming: bool = True  # A checkpoint may have flax's plain layout instead.
    has_tokenizer: bool = False  # Whether the folder already holds one, which then stays.
    takes_tokenizer: bool = True  # Whether one that comes with the source or its base is wanted.
    verified_record: Record | None = None  # The record of the conversion that is being verified.


@dataclass(frozen=True)
class Conversion:
    parts: Parts
    target: Target
    model: Model
    decisions: Decisions  # With model_type first, and the rest in the order of the family's fields.
    claims: tuple[Claim, ...]  # Everything that was weighed for those.
    companions: Companions
    plan: Plan
    documents: Mapping[str, dict[str, Any]]  # The JSON files that follow from the model, by name.
    record: Record
    small_files: Mapping[str, bytes]  # Every file but the weights.
    notes: Sequence[str]  # How the small files differ from what was read.

    @property
    def weight_files(self) -> list[File]:
        return [file for source in self.parts.sources for file in source.files]

    @property
    def other_inputs(self) -> list[str]:
        """The locations of the other files that it was made from."""
        return [*self.parts.inputs, *self.companions.inputs]


def settle(parts: Parts, target: Target, options: CheckedOptions, budget: Budget) -> Conversion:
    """Decide the settings, hold them against the weights, and plan every file."""
    _refuse_idle_options(parts, target, options)
    refuse_unanswered(parts.questions, options)
    vocab, claims = decide_vocabulary(parts.terms.weights.sizes.vocab, parts.claims)
    companions = Companions()
    if target.format is Format.FOLDER:
        output_with_tokenizer = target.location if target.has_tokenizer else None
        companions = read_companions(
            parts, vocab.value, options, output_with_tokenizer, budget, target.takes_tokenizer
        )

    claims = companions.with_token_claims(prepare_claims(parts.terms.weights, claims), parts)
    decisions = _decide(parts, target, claims, vocab, companions.tokenizer, budget)
    model = model_of(parts.terms.weights, decisions)
    if companions.tokenizer and model.head == SCORE_HEAD and model.pad_token_id is not None:
        companions = replace(companions, tokenizer=companions.tokenizer.with_padding(model.pad_token_id))
    _refuse_misfits(parts, model, decisions, companions, options)
    if target.format is Format.CHECKPOINT and target.takes_tokenizer:
        companions = tokenizer_for_trainers(parts, model.vocab_size, budget)

    adapter = lora.Adapter(parts.terms.factors, decisions[ALPHA].value) if parts.terms.factors else None
    dtype = _dtype(target, options, merges=adapter is not None and target.format is not Format.ADAPTER)
    ingredients = Ingredients(model, parts.terms.weights, parts.terms.diff_base, adapter)
    plan, documents = _plan(ingredients, dtype, target, parts, options)
    notes = [*companions.notes, *(companions.tokenizer.notes if companions.tokenizer else ())]
    if target.format is Format.FOLDER:
        carried = generation.carried_generation(companions.generations)
        document = generation.generation_config(carried, decisions, parts.terms.weights)
        documents[hf_folder.GENERATION_CONFIG] = document
        notes += generation.notes_on_generation(document, companions.generations, decisions)

    small_files = {name: json_file.serialize(document) for name, document in documents.items()}
    if companions.tokenizer:
        is_beside = target.format is Format.CHECKPOINT
        subfolder = locations.base_name(folder_beside(target.location)) + "/" if is_beside else ""
        files = companions.tokenizer.files(model.max_position_embeddings)
        small_files |= {subfolder + name: content for name, content in files.items()}
    record = make_record(parts, decisions, options, dtype, small_files)
    if target.format is Format.CHECKPOINT:
        ((name, config),) = documents.items()
        small_files[name] = json_file.serialize(config | {RECORD_KEY: record.brief()})
    else:
        small_files[RECORD] = json_file.serialize(record.document())
    return Conversion(
        parts,
        target,
        model,
        decisions,
        tuple(claims),
        companions,
        plan,
        documents,
        record,
        small_files,
        notes,
    )


def _decide(
    parts: Parts,
    target: Target,
    claims: list[Claim],
    vocab: Decision,
    tokenizer: Tokenizer | None,
    budget: Budget,
) -> Decisions:
    weights = parts.terms.weights
    decisions = decide_settings(
        weights, claims, rotary_pattern.describe_pattern(parts.terms.trained, parts.pattern)
    )
    decisions[VOCAB_SIZE] = vocab
    if parts.terms.factors and not decisions[TIED].value:
        peft.refuse_head_without_new_rows(weights, parts.terms.factors)
    if decisions[TIED].value and parts.terms.factors and parts.terms.factors.unties:
        if is_chosen(decisions[TIED]):
            raise InputError(f"{TIED} cannot be true, as the adapter changes the embedding or the head")
        decisions[TIED] = Decision(False, UNTIED_BY_ADAPTER)
    _refuse_untied_head(weights, decisions[TIED], budget)
    if parts.source.is_checkpoint:
        # Metadata may be from a fork that we do not know, but the JSON of `to-easylm` is our own word.
        in_json = [
            claim for claim in claims if parts.source.config and claim.origin == parts.source.config.origin
        ]
        refuse_relabelled_layout(claims, claims if target.format is Format.CHECKPOINT else in_json)
    if model_of(weights, decisions).head == SCORE_HEAD:
        decisions.pop(PAD, None)
        if padding := tokens.reward_padding(decisions, claims, tokenizer, parts.source.is_checkpoint):
            decisions[PAD] = padding
    tokens.refuse_ids_outside(decisions, vocab.value)
    if target.format is Format.CHECKPOINT:
        decisions |= _changes_for_training(parts, decisions)
    elif target.verified_record is None:  # A folder that is being verified has been accepted as it is.
        _refuse_what_transformers_cannot_do(weights, decisions)
    in_order = {key: decisions[key] for key in weights.family.specs() if key in decisions}
    alpha = {ALPHA: _lora_alpha(claims)} if parts.terms.factors else {}
    sampling = {key: opinions[0] for key in SAMPLING if (opinions := ranked(claims, key))}
    return {"model_type": parts.model_type, **in_order, **alpha, **sampling}


def _refuse_misfits(
    parts: Parts, model: Model, decisions: Decisions, companions: Companions, options: CheckedOptions
) -> None:
    """Settings, or a tokenizer from elsewhere, that do not go with these weights."""
    if not options.no_weight_check:
        rotary_pattern.refuse_contradiction(parts.terms.trained, model, parts.pattern)
    tokenizer, came_with = companions.tokenizer, companions.tokenizer_came_with
    if tokenizer and came_with is None:
        tokens.refuse_endless_generation(tokenizer, decisions[EOS])
    if tokenizer and came_with is not parts.source and not options.no_weight_check:
        refuse_foreign_tokenizer(parts.terms.trained.stored[EMBEDDING, None], tokenizer)


def _plan(
    ingredients: Ingredients,
    dtype: DType | None,
    target: Target,
    parts: Parts,
    options: CheckedOptions,
) -> tuple[Plan, dict[str, dict[str, Any]]]:
    """The weights, and the JSON files that go with them."""
    model, adapter = ingredients.model, ingredients.adapter
    if target.format is Format.CHECKPOINT:
        name = locations.base_name(json_beside(target.location))
        return plan_checkpoint(ingredients, dtype, target.streaming), {name: model.trainer_config()}
    if adapter and target.format is Format.ADAPTER:
        config = peft.peft_config(adapter, model, _name_for_peft(parts, target))
        return plan_adapter(ingredients, dtype), {hf_folder.ADAPTER_CONFIG: config}
    plan = plan_folder(ingredients, dtype)
    return plan, {
        hf_folder.CONFIG: hf_config.model_config(model, plan.main_dtype, parts.configs, options.ignore_key),
        hf_folder.INDEX: plan.index(),
    }


def _name_for_peft(parts: Parts, target: Target) -> tuple[str | None, str | None]:
    """The base's name and revision. A path is given only to an adapter that stays on this machine."""
    for folder in parts.base_folders:
        if on_hub := locations.hub_repository(folder):
            return on_hub
        if not (locations.scheme_of(folder) or locations.scheme_of(target.location)):
            return locations.absolute(folder), None
    return None, None


def model_of(weights: Weights, decisions: Decisions) -> Model:
    return weights.family(**{key: decisions[key].value for key in weights.family.specs() if key in decisions})


def model_as_stored(parts: Parts, budget: Budget) -> Model:
    """For a model that is only to be run or compared, with no target."""
    refuse_unanswered(parts.questions if parts.source.folder else [], CheckedOptions())
    decisions = decide_settings(parts.terms.weights, prepare_claims(parts.terms.weights, parts.claims))
    _refuse_untied_head(parts.terms.weights, decisions[TIED], budget)
    return model_of(parts.terms.weights, decisions)


def _refuse_idle_options(parts: Parts, target: Target, options: CheckedOptions) -> None:
    source, vocab = parts.source, parts.terms.weights.sizes.vocab
    has_layout = any(each.is_checkpoint for each in parts.sources) or target.format is Format.CHECKPOINT
    if not has_layout and (options.rope_layout or "rope_layout" in options.settings):
        raise UsageError(
            f"the rotary layout is a choice only for a checkpoint, and {source.name} is a folder"
        )
    if options.metadata and not source.is_checkpoint:
        raise UsageError(f"--metadata describes a checkpoint, and {source.name} is a folder")
    if ALPHA in options.settings and not parts.terms.factors:
        raise UsageError(f"{ALPHA} is set, but {source.name} holds no LoRA tensors")
    if options.settings.get(VOCAB_SIZE, vocab) != vocab and target.format is Format.ADAPTER:
        raise UsageError(f"an adapter alone cannot change its base's {VOCAB_SIZE}; leave out --adapter")
    if target.format is not Format.FOLDER and (idle := flags_for_a_folder(options)):
        raise UsageError(f"{idle[0]} applies only to a Hugging Face model, not to a checkpoint or an adapter")


def flags_for_a_folder(options: CheckedOptions) -> list[str]:
    """Those of the given flags that shape files which only a model's folder has."""
    flags = {"--tokenizer": options.tokenizer, "--chat-template": options.chat_template}
    sampling = [f"--set {key}" for key in SAMPLING if key in options.settings]
    return [flag for flag, value in flags.items() if value] + sampling


def _refuse_untied_head(weights: Weights, tying: Decision, budget: Budget) -> None:
    """Where the embedding is to stand in for a head that is stored too, the two must be the same."""
    head, embedding = (weights.stored.get((role, None)) for role in (LM_HEAD, EMBEDDING))
    if not (tying.value and head and embedding) or head.view == embedding.view:
        return
    pair = Pair(Tensor(Entry(head.name, head.view.dtype, head.shape), (embedding,)), head)
    with closing(differences([pair], budget, lambda _: None)) as found:
        if next(found, None):
            raise SettingError(
                f"{tying.origin.label} ties the embeddings, but the stored {head.name} differs from them and "
                "would be lost",
                Remedy({TIED: "false"}, "to keep that head"),
            )


def _changes_for_training(parts: Parts, decisions: Decisions) -> Decisions:
    family, model, changes = parts.terms.weights.family, model_of(parts.terms.weights, decisions), Decisions()
    if parts.source.is_checkpoint and (parts.terms.weights.is_checkpoint or parts.terms.factors):
        return changes  # A trainer has already run this model as it is.
    if reason := model.why_unloadable():
        raise InputError(f"no trainer could load this model: {reason}")
    if model.tie_word_embeddings and family.training.unties and not is_chosen(decisions[TIED]):
        changes[TIED] = Decision(False, Origin(Party.DEFAULT, "default, with the embedding again as lm_head"))
    window = model.computation().window
    if window and window < model.max_position_embeddings and not is_chosen(decisions[CONTEXT]):
        changes[CONTEXT] = Decision(window, CUT_TO_WINDOW)
    return changes


def _refuse_what_transformers_cannot_do(weights: Weights, decisions: Decisions) -> None:
    for key, fixed in weights.family.config_keys.fixed.items():
        value, origin = decisions[key]
        if value != fixed:
            raise SettingError(
                f"{key} is {as_typed(value)} ({origin.label}), but transformers has no such setting for "
                f"{weights.family.title} and always uses {as_typed(fixed)}, so the logits would differ",
                Remedy({key: as_typed(fixed)}, "to accept that"),
            )


def _lora_alpha(claims: list[Claim]) -> Decision:
    opinions = ranked(claims, ALPHA)
    if not opinions:
        raise SettingError(
            f"nothing states the adapter's {ALPHA}, which only its run's metadata holds",
            Remedy({ALPHA: "VALUE"}),
        )
    return opinions[0]


def _dtype(target: Target, options: CheckedOptions, merges: bool) -> DType | None:
    """None lets each tensor keep its own."""
    if target.verified_record and (options.dtype is None or (merges and options.cast_to is None)):
        return target.verified_record.dtype
    # In 16 bits, a merge would round away much of what the adapter has learned.
    return options.cast_to or (DType.F32 if merges else None)
