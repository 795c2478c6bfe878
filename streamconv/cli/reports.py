"""Results as lines for people."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence

from streamconv import (
    ConvertResult,
    Description,
    ImportResult,
    ScoreResult,
    StepsResult,
    Trainer,
    VerifyResult,
)
from streamconv.sizes import format_size


def lines_of(result: object, with_trainers: bool = True) -> Iterator[str]:
    match result:
        case Description():
            yield from _description_lines(result, with_trainers)
        case ConvertResult():
            yield _conversion_line(result)
        case ImportResult():
            yield from _import_lines(result)
        case VerifyResult():
            yield from _verification_lines(result)
        case ScoreResult():
            yield from _score_lines(result)
        case StepsResult():
            for step in sorted({*result.steps, *result.failures}):
                lines = (
                    lines_of(result.steps[step])
                    if step in result.steps
                    else [f"failed: {result.failures[step]}"]
                )
                yield from (f"step {step}: {line}" for line in lines)


def _description_lines(found: Description, with_trainers: bool) -> Iterator[str]:
    yield f"source      {found.source} ({format_size(found.source_bytes)})"
    for saved in found.checkpoints if len(found.checkpoints) > 1 or not found.layout else ():
        step = "unknown" if saved.step is None else saved.step
        yield f"  step {step:<9} {saved.kind:18} {format_size(saved.size):>10}  {saved.name}"
    if found.layout in ("streaming", "flax"):
        stacked = "" if found.stack_axis is None else f", layers stacked on axis {found.stack_axis}"
        yield f"layout      {found.layout} {'train state' if found.train_state else 'params'}{stacked}"
        yield f"step        {'unknown' if found.step is None else found.step}"
    elif found.layout:
        yield f"layout      Hugging Face folder, {found.layout}"
    if found.family:
        yield f"family      {found.family}"
    if found.layout:
        yield (
            f"weights     {found.parameters:,} parameters in {found.tensors} tensors "
            f"({', '.join(found.dtypes)})"
        )
    if found.rotary_signs:
        yield f"rotary      {found.rotary_signs}"
    for part, size in found.skipped.items():
        yield f"skipped     {part} ({format_size(size)})"
    if found.settings:
        yield "settings"
    for key, setting in found.settings.items():
        value = setting.value[0] if key == "architectures" else setting.value
        yield f"  {key:24} {value if isinstance(value, str) else json.dumps(value):17} {setting.origin}"
    if found.output_bytes is not None:
        largest = format_size(max(found.shards.values(), default=0))
        what = (
            f"{len(found.shards)} shards in {found.output_dtype}, the largest {largest}"
            if found.shards
            else None
        )
        yield (
            f"output      {what or f'one checkpoint in {found.output_dtype}'}; needs "
            f"{format_size(found.output_bytes)} of disk"
        )
    for note in found.notes:
        yield f"note        {note}"
    if with_trainers:
        yield from _trainer_lines(found.trainers)
    if found.problem:
        yield f"cannot be converted: {found.problem}"


def _trainer_lines(trainers: Sequence[Trainer]) -> Iterator[str]:
    for trainer in trainers:
        if trainer.problem:
            yield f"{trainer.name} would run this model wrongly: {trainer.problem}"
        else:
            yield f"For {trainer.name}: {shlex.join(trainer.flags)}"


def _conversion_line(result: ConvertResult) -> str:
    if result.already_done:
        return f"{result.output} already holds this conversion, checked in {result.seconds:.1f} s"
    kept = f", {result.resumed_shards} of them kept from an earlier run" if result.resumed_shards else ""
    return (
        f"Wrote {result.output}: {format_size(result.output_bytes)} of {result.dtype} in "
        f"{result.shards} shards{kept}, in {result.seconds:.1f} s"
    )


def _import_lines(result: ImportResult) -> Iterator[str]:
    kept = (
        f", {format_size(result.resumed_bytes)} of it kept from an earlier run"
        if result.resumed_bytes
        else ""
    )
    if result.already_done:
        yield f"{result.output} already holds this model, checked in {result.seconds:.1f} s"
    else:
        size = f"{format_size(result.output_bytes)} of {result.dtype}"
        yield f"Wrote {result.output} and {result.config}: {size}{kept}, in {result.seconds:.1f} s"
    yield from _trainer_lines(result.trainers)


def _verification_lines(result: VerifyResult) -> Iterator[str]:
    yield (
        f"{result.output} matches the checkpoint: {result.parameters:,} values of {result.dtype} in "
        f"{result.tensors} tensors, and the config, checked in {result.seconds:.1f} s"
    )
    if result.unchecked_settings:
        yield (
            f"Taken on trust from the folder: {', '.join(result.unchecked_settings)}. "
            "Give them with --set or --config to compare them, or test them with `streamconv score`"
        )


def _score_lines(result: ScoreResult) -> Iterator[str]:
    yield f"tokens      {result.tokens}"
    yield from (f"note        {note}" for note in result.notes)
    if result.reward is not None:
        yield f"reward      {result.reward:.4f}"
        return
    yield f"loss        {result.loss:.4f}"
    yield f"perplexity  {result.perplexity:.5g}"
    yield "likeliest next tokens"
    for token in result.next_tokens:
        yield f"  {token.probability:7.2%}  {token.id:>6}  {token.piece or ''}".rstrip()
