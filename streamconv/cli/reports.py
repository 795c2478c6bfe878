"""Results as lines for people, or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from streamconv import ConvertResult, Description, ScoreResult, VerifyResult
from streamconv.errors import safe_text
from streamconv.sizes import format_size

Result = ConvertResult | Description | ScoreResult | VerifyResult


def print_result(result: Result, lines: Iterable[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps({key: value for key, value in asdict(result).items() if key != "logits"}, indent=2))
    else:
        for line in lines:
            print(safe_text(line))


def description_lines(found: Description) -> Iterator[str]:
    yield f"source      {found.source} ({format_size(found.source_bytes)})"
    if found.layout:
        stacked = "" if found.stack_axis is None else f", layers stacked on axis {found.stack_axis}"
        yield f"layout      {found.layout} {'train state' if found.train_state else 'params'}{stacked}"
        yield f"step        {'unknown' if found.step is None else found.step}"
        dtypes = ", ".join(found.dtypes)
        yield f"weights     {found.parameters:,} parameters in {found.tensors} tensors ({dtypes})"
    for part, size in found.skipped.items():
        yield f"skipped     {part} ({format_size(size)})"
    if found.settings:
        yield "settings"
    for key, setting in found.settings.items():
        value = setting.value[0] if key == "architectures" else setting.value
        yield f"  {key:24} {value if isinstance(value, str) else json.dumps(value):17} {setting.origin}"
    if found.output_bytes is not None:
        yield (
            f"output      {len(found.shards)} shards in {found.output_dtype}, the largest "
            f"{format_size(max(found.shards.values()))}; needs {format_size(found.output_bytes)} of disk"
        )
    for note in found.notes:
        yield f"note        {note}"
    if found.problem:
        yield f"cannot be converted: {found.problem}"


def conversion_lines(result: ConvertResult) -> Iterator[str]:
    kept = f", {result.resumed_shards} of them kept from an earlier run" if result.resumed_shards else ""
    yield (
        f"Wrote {result.output}: {format_size(result.output_bytes)} of {result.dtype} in "
        f"{result.shards} shards{kept}, in {result.seconds:.1f} s"
    )


def verification_lines(result: VerifyResult) -> Iterator[str]:
    yield (
        f"{result.output} matches its source: {result.parameters:,} values of {result.dtype} in "
        f"{result.tensors} tensors, the config and the index, checked in {result.seconds:.1f} s"
    )
    if result.unchecked_settings:
        yield (
            f"Taken on trust from its config.json: {', '.join(result.unchecked_settings)}. "
            "Give convert's options to compare these, or test them with `streamconv score`"
        )


def score_lines(result: ScoreResult) -> Iterator[str]:
    yield f"tokens      {result.tokens}"
    if result.reward is not None:
        yield f"reward      {result.reward:.4f}"
        return
    yield f"loss        {result.loss:.4f}"
    yield f"perplexity  {result.perplexity:.5g}"
    yield "likeliest next tokens"
    for token in result.next_tokens:
        yield f"  {token.probability:7.2%}  {token.id:>6}  {token.piece or ''}".rstrip()
