"""Results as lines for people."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence

from streamconv import (
    Checkpoint,
    ConvertResult,
    Description,
    ImportResult,
    ScoreResult,
    StepsResult,
    Trainer,
    VerifyResult,
)
from streamconv.basics.sizes import format_size
from streamconv.conversion.trainers import flag_value

_LAYOUTS = {
    "streaming": "EasyLM checkpoint",
    "flax": "plain Flax msgpack",
    "safetensors": "Hugging Face folder, safetensors",
    "pytorch": "Hugging Face folder, PyTorch files",
    "meta": "Meta's own files",
    "peft": "PEFT folder",
}


def lines_of(result: object) -> Iterator[str]:
    match result:
        case Description():
            yield from _description_lines(result)
        case ConvertResult():
            yield from _conversion_lines(result)
        case ImportResult():
            yield from _import_lines(result)
        case VerifyResult():
            yield from _verification_lines(result)
        case ScoreResult():
            yield from _score_lines(result)
        case StepsResult():
            if not (result.steps or result.failures):
                yield "The run has no such steps yet"
            for step in sorted({*result.steps, *result.failures}):
                lines = (
                    lines_of(result.steps[step])
                    if step in result.steps
                    else [f"failed: {result.failures[step]}"]
                )
                yield from (f"step {step}: {line}" for line in lines)


def note_lines(notes: Sequence[str]) -> list[str]:
    return [f"note        {note}" for note in notes]


def lines_to_check(found: Description) -> Iterator[str]:
    """What a person should look at before a conversion starts. `inspect` has the rest."""
    step = "" if found.step is None else f", step {found.step}"
    yield f"source      {found.source} ({format_size(found.source_bytes)}{step})"
    yield f"family      {found.family}"
    yield from _setting_lines(found, found.settings_to_check)
    yield from note_lines(found.notes)


def _setting_lines(found: Description, keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        value = found.settings[key].value
        text = value if isinstance(value, str) else json.dumps(value)
        yield f"  {key:24} {text:12} {found.settings[key].origin}"


def _description_lines(found: Description) -> Iterator[str]:
    yield f"source      {found.source} ({format_size(found.source_bytes)})"
    yield from _checkpoint_lines(found.checkpoints)
    if found.layout:
        contents = [
            _LAYOUTS[found.layout],
            "with optimizer state" if found.train_state else "",
            "a LoRA adapter" if found.adapter else "",
            "" if found.stack_axis is None else f"layers stacked on axis {found.stack_axis}",
        ]
        yield f"kind        {', '.join(filter(None, contents))}"
        dtypes = ", ".join(found.dtypes)
        yield f"weights     {found.parameters:,} parameters in {found.tensors} tensors ({dtypes})"
    if found.step is not None:
        yield f"step        {found.step}"
    if found.family:
        yield f"family      {found.family}"
    for part, size in found.skipped.items():
        yield f"skipped     {part} ({format_size(size)})"
    if found.settings:
        yield "settings"
    yield from _setting_lines(found, found.settings)
    if found.output_bytes is not None:
        shards = (
            f"{len(found.shards)} shard{'s' * (len(found.shards) > 1)}" if found.shards else "one checkpoint"
        )
        yield f"output      {shards} in {found.output_dtype}, {format_size(found.output_bytes)} in all"
    yield from note_lines(found.notes)
    yield from _trainer_lines(found.trainers)
    if found.problem:
        yield f"cannot be converted: {found.problem}"


def _checkpoint_lines(checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    for saved in checkpoints:
        step = "unknown" if saved.step is None else saved.step
        time = (saved.saved_at or "").replace("T", " ").replace("+00:00", " UTC")
        mark = "*" if saved.chosen else " "
        yield f"{mark} step {step:<9} {saved.kind:18} {format_size(saved.size):>10}  {time:23}  {saved.name}"
    if any(saved.chosen for saved in checkpoints):
        yield "(* marks the file that --step takes)"


def _trainer_lines(trainers: Sequence[Trainer]) -> Iterator[str]:
    """The command of one that runs the model rightly, and the names of the others."""
    fitting = [trainer for trainer in trainers if trainer.problem is None]
    fitting.sort(key=lambda trainer: trainer.name != "EasyLM 2024")  # Upstream is the likeliest to be used.
    for trainer in fitting[:1]:
        yield ""
        yield f"For {trainer.name}, with your own flags for the data and the optimizer:"
        for sentence in trainer.advice.split(". ") if trainer.advice else ():
            yield f"  # {sentence}."
        variables = [f"{name}={value}" for name, value in trainer.environment.items()]
        start = " ".join([*variables, "python -m", trainer.command])
        *lines, last = [start, *(f"    {shlex.quote(flag)}" for flag in trainer.flags)]
        yield from (f"  {line} \\" for line in lines)
        yield f"  {last}"
        yield ""
    if fitting[1:]:
        others = ", ".join(flag_value(trainer) for trainer in fitting[1:])
        yield f"For another trainer's command, repeat `to-easylm` with --trainer and one of: {others}"
    for trainer in trainers:
        if trainer.problem:
            yield f"{trainer.name} would run this model wrongly: {trainer.problem}"


def _conversion_lines(result: ConvertResult) -> Iterator[str]:
    if result.already_done:
        yield f"{result.output} already holds this conversion, checked in {result.seconds:.1f} s"
    else:
        kept = (
            f", {result.resumed_shards} of them kept from an earlier attempt" if result.resumed_shards else ""
        )
        yield (
            f"Wrote {result.output}: {format_size(result.output_bytes)} of {result.dtype} in "
            f"{result.shards} shard{'s' * (result.shards > 1)}{kept}, in {result.seconds:.1f} s"
        )
    if result.lacks_tokenizer:
        yield "The folder has no tokenizer. To add one, repeat the command with --tokenizer and --overwrite"


def _import_lines(result: ImportResult) -> Iterator[str]:
    if result.already_done:
        yield f"{result.output} already holds this model, checked in {result.seconds:.1f} s"
    else:
        size = f"{format_size(result.output_bytes)} of {result.dtype}"
        kept = (
            f", {format_size(result.resumed_bytes)} of it kept from an earlier attempt"
            if result.resumed_bytes
            else ""
        )
        yield f"Wrote {result.output} and {result.config}: {size}{kept}, in {result.seconds:.1f} s"
    yield from _trainer_lines(result.trainers)


def _verification_lines(result: VerifyResult) -> Iterator[str]:
    yield f"{result.output} matches {result.source}, checked in {result.seconds:.1f} s"
    values = f"all {result.parameters:,} values in {result.tensors} tensors, as {result.dtype}"
    yield f"Compared: {'; '.join([values, *result.compared])}"
    if result.unchecked_settings:
        yield (
            f"Taken on trust from OUTPUT: {', '.join(result.unchecked_settings)}. They came from options, or "
            "SOURCE leaves them open. To check them, give verify the options of the conversion"
        )
    for files in result.unchecked_files:
        yield f"Not compared: {files}"


def _score_lines(result: ScoreResult) -> Iterator[str]:
    yield f"tokens      {result.tokens}"
    yield from note_lines(result.notes)
    if result.reward is not None:
        yield f"reward      {result.reward:.4f}"
        return
    yield f"loss        {result.loss:.4f}"
    yield f"perplexity  {result.perplexity:.5g}"
