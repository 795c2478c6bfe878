"""A source and its conversion, as plain data for people and programs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from streamconv.basics.errors import StreamconvError, safe_text
from streamconv.conversion.laying_out import Conversion, Format
from streamconv.conversion.record import Setting
from streamconv.conversion.trainers import Trainer, TrainerFiles, advice_if_untrainable, describe_trainers
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD
from streamconv.formats.hf_folder import ADAPTER_CONFIG, file_names
from streamconv.settings.decide import FROM_SHAPES, OF_SOURCE
from streamconv.settings.facts import CONTEXT, DERIVED_HEAD_KEYS, MODEL_TYPE, TIED, Rank, as_typed
from streamconv.sources.checkpoint_file import json_beside
from streamconv.sources.runs import Checkpoint
from streamconv.sources.source import Source
from streamconv.storage.locations import absolute
from streamconv.tokenizer import TOKENIZER_FILES, folder_beside
from streamconv.weights.recipe import Recipe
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
        self.step, self.train_state = source.step, source.is_train_state
        self.skipped |= {name: source.arrays[name].size for name in vision_weights(source.arrays)}

    def add_recipe(self, recipe: Recipe) -> None:
        weights, pattern = recipe.weights, recipe.rotary_pattern
        self.family, self.stack_axis = weights.family.title, weights.stack_axis
        for key, value in weights.family.settings_in_shapes(weights.sizes).items():
            self.settings[weights.family.config_name(key)] = Setting(value, FROM_SHAPES)
        if pattern:
            self.rotary_period, self.rotary_signs = pattern.period, describe_pattern(recipe.trained, pattern)

    def add_conversion(self, conversion: Conversion) -> None:
        model, plan, weights = conversion.model, conversion.plan, conversion.recipe.weights
        self.settings = conversion.record.settings
        self.settings_to_check = [
            model.config_name(key)
            for key, fact in conversion.settings.items()
            if fact.rank is not Rank.SHAPES and key not in (MODEL_TYPE, *DERIVED_HEAD_KEYS)
        ]
        for role in model.heads().values():
            if role != model.head and weights.has(role):
                self.skipped[weights.name_of(role)] = weights.stored[role, None].view.size
        self.output_dtype, self.output_bytes = plan.main_dtype.label, plan.size
        if conversion.target.format is Format.CHECKPOINT:
            self.trainers = _trainers(conversion)
            if tokenizer := conversion.tokenizer:
                self.notes.append(
                    f"transformers 4.41, which the trainers use, would not read {tokenizer.name}'s tokenizer "
                    "rightly. One that it does is written to "
                    + safe_text(folder_beside(conversion.target.location))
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
    description.add_source(conversion.inputs.source)
    description.add_recipe(conversion.recipe)
    description.add_conversion(conversion)
    return description


def _trainers(conversion: Conversion) -> list[Trainer]:
    target, holder = conversion.target, conversion.inputs.tokenizer_holder
    location = absolute(target.location)  # A trainer is started in its own folder.
    checkpoint = f"{'params' if target.streaming else 'flax_params'}::{location}"
    folder, names = None, list[str]()
    if tokenizer := conversion.tokenizer:
        folder, names = folder_beside(location), list(tokenizer.files(context=0))
    elif holder and holder.folder and not conversion.leaves_tokenizer:
        folder, names = absolute(holder.name), list(file_names(holder.folder, also=TOKENIZER_FILES))
    files = TrainerFiles(checkpoint, json_beside(location), folder, names)
    return describe_trainers(conversion.model, files)


def _notes_on_settings(conversion: Conversion) -> Iterator[str]:
    model, settings, target = conversion.model, conversion.settings, conversion.target.format
    for key, value, rank, origin, _ in conversion.inputs.facts(type(model)):
        if (
            rank is Rank.PRESET
            and key in settings
            and settings[key].rank in OF_SOURCE
            and settings[key].value != value
        ):
            yield f"{key} is taken from SOURCE and not from {origin}; --set overrides both"
    if settings[CONTEXT].rank is Rank.FOR_TRAINING:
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
            yield (
                "the adapter names no base, so AutoPeftModel cannot load it. Repeat the command with "
                "--base hf://OWNER/REPO --overwrite"
            )
    if target is Format.FOLDER and model.head == SCORE_HEAD and model.pad_token_id is None:
        yield (
            "without a padding token, transformers scores one text at a time. Repeat the command with "
            "--overwrite, and with --tokenizer or --set pad_token_id=N"
        )
    elif target is Format.FOLDER and model.eos_token_id is None:
        yield (
            "nothing gives this model's EOS token, so generation will not stop by itself. Repeat the "
            "command with --overwrite, and with --tokenizer or --set bos_token_id=N --set eos_token_id=N"
        )


def _notes_on_source(conversion: Conversion) -> Iterator[str]:
    inputs, recipe = conversion.inputs, conversion.recipe
    if recipe.base_is_unconfirmed:
        yield (
            "with these dtypes, the diff's values cannot show whether --base is the right model. Check the "
            "result with `streamconv score`"
        )
    tokenizer, vocab = conversion.tokenizer, conversion.model.vocab_size
    rows = tokenizer and tokenizer.rows_of_own_model
    if inputs.base and inputs.tokenizer_holder is inputs.base and isinstance(rows, int) and rows < vocab:
        yield (
            f"the model has {vocab - rows:,} more rows than its base, whose tokenizer has no tokens for "
            "them. If training added tokens, repeat the command with their --tokenizer and --overwrite"
        )
    if conversion.settings[TIED] in recipe.facts:
        yield "the adapter makes the head differ from the embedding, so they are no longer tied"
    stored = {**recipe.weights.stored, **recipe.replacements}
    if any(stored[role, None].shape[0] < vocab for role in (EMBEDDING, LM_HEAD) if (role, None) in stored):
        yield f"the vocabulary grows to {vocab:,}. A new row that no file holds is the mean of the others"
    yield from inputs.source.notes
    if conversion.target.format is Format.ADAPTER and not inputs.source.is_adapter:
        yield "the base weights in SOURCE are left out. The adapter is right only on those very weights"
    for file in conversion.weight_files:
        if file.version is None:
            yield f"{file.name} has no ETag or date, so a change during the conversion cannot be noticed"
