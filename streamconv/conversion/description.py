"""A source and its conversion, as plain data for people and programs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from streamconv.basics.errors import StreamconvError, safe_text
from streamconv.conversion.record import shown_settings
from streamconv.conversion.settle import CUT_TO_WINDOW, UNTIED_BY_ADAPTER, Conversion, Format
from streamconv.conversion.trainers import Trainer, TrainerFiles, advice_if_untrainable, describe_trainers
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD
from streamconv.formats.hf_folder import ADAPTER_CONFIG, file_names
from streamconv.settings.decide import ranked
from streamconv.settings.facts import (
    DERIVED_HEAD_KEYS,
    FROM_SHAPES,
    TIED,
    Decision,
    Party,
    Setting,
    as_typed,
)
from streamconv.sources.companions import holder_of_tokenizer
from streamconv.sources.parts import Parts
from streamconv.sources.readers import json_beside
from streamconv.sources.runs import Checkpoint
from streamconv.sources.source import Source
from streamconv.storage.locations import absolute, hub_repository, looks_like_a_repository
from streamconv.tokenizer import TOKENIZER_FILES, folder_beside
from streamconv.weights.recognize import vision_weights
from streamconv.weights.rotary_pattern import describe_pattern


@dataclass
class Description:
    """What could not be learned stays empty, and `problem` says why."""

    source: str
    source_bytes: int
    layout: str | None = None  # "streaming", "flax", "safetensors", "pytorch", "meta" or "peft".
    family: str | None = None
    train_state: bool = False
    adapter: bool = False  # Whether it holds nothing but LoRA tensors.
    stack_axis: int | None = None
    step: int | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)  # Of a run folder.
    tensors: int = 0
    parameters: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)  # Parameters of each.
    skipped: dict[str, int] = field(default_factory=dict)  # Bytes of each part.
    settings: dict[str, Setting] = field(default_factory=dict)
    settings_to_check: list[str] = field(default_factory=list)  # Those that the shapes do not give.
    rotary_period: int | None = None  # What the weights show, if they show anything.
    rotary_signs: str | None = None
    output_dtype: str | None = None
    shards: dict[str, int] = field(default_factory=dict)  # Bytes of each.
    output_bytes: int | None = None
    trainers: list[Trainer] = field(default_factory=list)  # If the output is a checkpoint.
    notes: list[str] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)  # The notes about earlier work that was thrown away.
    problem: str | None = None

    def __post_init__(self) -> None:
        self.error: StreamconvError | None = None  # Not a field, so --json leaves it out.

    def add_source(self, source: Source) -> None:
        self.source, self.source_bytes, self.layout = source.name, source.size, source.layout
        dtypes: Counter[str] = Counter()
        for array in source.arrays.values():
            dtypes[array.dtype] += math.prod(array.shape)
        self.tensors, self.dtypes, self.parameters = len(source.arrays), dict(dtypes), dtypes.total()
        self.skipped = dict(source.skipped)
        self.adapter = source.is_adapter
        if source.catalog:
            self.step = source.catalog.step
            self.train_state = self.step is not None or source.catalog.optimizer_bytes > 0

    def add_parts(self, parts: Parts) -> None:
        weights, arrays, pattern = parts.terms.weights, parts.source.arrays, parts.pattern
        self.family, self.stack_axis, self.step = weights.family.title, weights.stack_axis, parts.step
        shapes = weights.family.settings_in_shapes(weights.sizes)
        self.settings = shown_settings(
            parts, {key: Decision(value, FROM_SHAPES) for key, value in shapes.items()}
        )
        self.skipped |= {name: arrays[name].size for name in vision_weights(arrays)}
        if pattern:
            self.rotary_period, self.rotary_signs = (
                pattern.period,
                describe_pattern(parts.terms.trained, pattern),
            )

    def add_conversion(self, conversion: Conversion) -> None:
        model, plan, weights = conversion.model, conversion.plan, conversion.parts.terms.weights
        self.settings = shown_settings(conversion.parts, conversion.decisions)
        self.settings_to_check = [
            model.config_name(key)
            for key, (_, origin) in conversion.decisions.items()
            if origin.party is not Party.SHAPES and key not in ("model_type", *DERIVED_HEAD_KEYS)
        ]
        for role in model.heads().values():
            if role != model.head and weights.has(role):
                self.skipped[weights.name_of(role)] = weights.stored[role, None].view.size
        self.output_dtype, self.output_bytes = plan.main_dtype.label, plan.size
        if conversion.target.format is Format.CHECKPOINT:
            self.trainers = _trainers(conversion)
            if tokenizer := conversion.companions.tokenizer:
                self.notes.append(
                    f"transformers 4.41, which the trainers use, cannot load {tokenizer.name}'s tokenizer. "
                    f"One that it can is written to {safe_text(folder_beside(conversion.target.location))}"
                )
            self.notes += advice_if_untrainable(model, self.trainers)
        else:
            self.shards = {shard.name: shard.size for shard in plan.shards}
            self.output_bytes += sum(map(len, conversion.small_files.values()))
        self.notes += [
            *conversion.notes,
            *_notes_on_settings(conversion),
            *_notes_on_source(conversion),
        ]


def describe(conversion: Conversion) -> Description:
    description = Description("", 0)
    description.add_source(conversion.parts.source)
    description.add_parts(conversion.parts)
    description.add_conversion(conversion)
    return description


def _trainers(conversion: Conversion) -> list[Trainer]:
    target, parts = conversion.target, conversion.parts
    location = absolute(target.location)  # A trainer is started in its own folder.
    checkpoint = f"{'params' if target.streaming else 'flax_params'}::{location}"
    folder, names = None, list[str]()
    if tokenizer := conversion.companions.tokenizer:
        folder, names = folder_beside(location), list(tokenizer.files(context=0))
    elif not conversion.companions.notes and (holder := holder_of_tokenizer(parts)) and holder.folder:
        folder, names = absolute(holder.name), list(file_names(holder.folder, also=TOKENIZER_FILES))
    files = TrainerFiles(checkpoint, json_beside(location), folder, names)
    return describe_trainers(conversion.model, files)


def _notes_on_settings(conversion: Conversion) -> Iterator[str]:
    model, decisions, target = conversion.model, conversion.decisions, conversion.target.format
    for key in model.specs():
        if key in decisions and decisions[key].origin.party is Party.SOURCE:
            for value, origin in ranked(conversion.claims, key):
                if origin.party is Party.PRESET and value != decisions[key].value:
                    yield f"{key} is taken from SOURCE and not from {origin.label}; --set overrides both"
    if decisions["max_position_embeddings"].origin == CUT_TO_WINDOW:
        yield (
            "no trainer has a sliding window, so the context is cut to the window's "
            f"{model.max_position_embeddings:,} tokens, within which the window changes nothing"
        )
    if target is Format.ADAPTER:
        rope = model.computation()
        yield (
            f"an adapter holds no settings, so load it on a base that has rope_theta {as_typed(rope.theta)} "
            f"and rope_scaling {as_typed(rope.rope_scaling)}, as in training"
        )
        if not conversion.documents[ADAPTER_CONFIG]["base_model_name_or_path"]:
            yield "the adapter names no base, so AutoPeftModel cannot load it. Give --base hf://OWNER/REPO"
    if target is Format.FOLDER and model.head == SCORE_HEAD and model.pad_token_id is None:
        yield (
            "without a padding token, transformers scores one text at a time; give --tokenizer, or "
            "--set pad_token_id=N"
        )
    elif target is Format.FOLDER and model.eos_token_id is None:
        yield (
            "nothing gives this model's EOS token, so generation will not stop by itself. Give --tokenizer, "
            "or --set bos_token_id=N --set eos_token_id=N"
        )


def _notes_on_source(conversion: Conversion) -> Iterator[str]:
    parts = conversion.parts
    if parts.terms.base_is_unconfirmed:
        yield (
            "with these dtypes, the diff's values cannot show whether --base is the right model. Check the "
            "result with `streamconv score`"
        )
    tokenizer, vocab = conversion.companions.tokenizer, conversion.model.vocab_size
    rows = tokenizer and tokenizer.rows_of_own_model
    if (
        parts.base
        and conversion.companions.tokenizer_came_with is parts.base
        and isinstance(rows, int)
        and rows < vocab
    ):
        yield (
            f"the model has {vocab - rows:,} more rows than its base, whose tokenizer has no tokens for "
            "them. If training added tokens, give that tokenizer with --tokenizer"
        )
    if conversion.decisions[TIED].origin == UNTIED_BY_ADAPTER:
        yield "the adapter changes the embedding or the head without the other, so they are no longer tied"
    stored = parts.terms.weights.stored
    if any(stored[role, None].shape[0] < vocab for role in (EMBEDDING, LM_HEAD) if (role, None) in stored):
        yield f"the vocabulary grows to {vocab:,}. A new row that no file holds is the mean of the others"
    named = parts.source.peft and parts.source.peft.base_name
    given = next(filter(None, map(hub_repository, parts.base_folders)), None)
    if named and given and looks_like_a_repository(named) and named.lower() != given[0].lower():
        yield f"the adapter names {named} as its base, and --base is {given[0]}. A wrong base cannot be seen"
    if parts.step is None and parts.metadata and parts.metadata.step is not None:
        yield (
            f"{parts.metadata.name} is of step {parts.metadata.step}, but seems to be from a later save than "
            "these weights, so their step is left unknown"
        )
    if conversion.target.format is Format.ADAPTER and not parts.source.is_adapter:
        yield "the base weights in SOURCE are left out. The adapter is right only on those very weights"
    for file in conversion.weight_files:
        if file.version is None:
            yield f"{file.name} has no ETag or date, so a change during the conversion cannot be noticed"
