"""The flags of `streamconv`."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterable
from typing import Any

from streamconv import UsageError, __version__
from streamconv.cli.process import Parser

_SOURCE = "a checkpoint or its run folder: a path, or an https, gs, s3 or hf URL"


def parse_value(text: str) -> Any:
    """JSON where it is JSON. The check of each setting reads the other spellings of numbers and flags."""
    if text.strip().lower() in ("none", "null"):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """As with any flag, the last value of a key wins."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}")
        settings[key.strip().lower()] = parse_value(value)
    return settings


def parse_ids(words: Iterable[str]) -> list[int]:
    ids = re.findall(r"[^\s,\[\]]+", " ".join(words))
    if not all(re.fullmatch(r"[0-9]{1,18}", id) for id in ids):
        raise UsageError("--ids takes whole numbers, separated by spaces or commas")
    return [int(id) for id in ids]


def _add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, as named in config.json")
    add("--max-memory", metavar="SIZE", help="the most that the whole process may take (default: 256MiB)")
    add("--json", action="store_true", help="print the result as JSON")


def _add_conversion_options(parser: argparse.ArgumentParser) -> None:
    _add_common(parser)
    add = parser.add_argument
    add("--quiet", action="store_true", help="print no progress and no summary")
    add(
        "--dtype",
        metavar="keep|bf16|fp16|fp32",
        help="the output's float type (default: keep, which is lossless)",
    )
    add("--preset", metavar="NAME", help="a known model size, such as 7b, llama2_13b or llama3_8b")
    add("--config", metavar="FILE", help="take settings from a Hugging Face config.json")
    add("--metadata", metavar="FILE", help="the run's metadata.pkl, if it is not beside the checkpoint")
    add("--no-metadata", action="store_true", help="ignore the metadata.pkl beside the checkpoint")
    add(
        "--rope-layout",
        metavar="interleaved|half",
        help="the checkpoint's rotary layout (default: interleaved)",
    )
    add("--base", metavar="CHECKPOINT", help="the model to add, when SOURCE is a weight diff")
    add("--no-diff-check", action="store_true", help="do not tell diffs from models by their final norm")
    add("--tokenizer", metavar="PATH", help="a sentencepiece model, a tokenizer.json or a tokenizer folder")
    add("--chat-template", metavar="FILE", help="a Jinja chat template to store with the tokenizer")
    add("--allow-nonfinite", action="store_true", help="convert weights that are NaN or infinite")


def build_parser() -> Parser:
    parser = Parser(prog="streamconv", description="Turn EasyLM LLaMA checkpoints into Hugging Face folders.")
    parser.add_argument("--version", action="version", version=f"streamconv {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    convert = command("convert", "write a checkpoint as a Hugging Face folder; run it again to resume")
    convert.add_argument("source", metavar="SOURCE", help=_SOURCE)
    convert.add_argument("output", metavar="OUTPUT", help="a folder, or an s3 or gs URL")
    convert.add_argument("--overwrite", action="store_true", help="replace a model that is already in OUTPUT")
    _add_conversion_options(convert)

    inspect = command("inspect", "describe a checkpoint and what converting it would write")
    inspect.add_argument("source", metavar="SOURCE", help=_SOURCE)
    verify = command("verify", "compare every value of a converted folder with its source")
    verify.add_argument("source", metavar="SOURCE", help=_SOURCE)
    verify.add_argument("output", metavar="OUTPUT", help="the converted folder")
    for reader in (inspect, verify):
        _add_conversion_options(reader)
        # Accepted so that one list of flags serves all three commands.
        reader.add_argument("--overwrite", action="store_true", help=argparse.SUPPRESS)

    score = command("score", "run a converted model on a text and print its loss")
    score.add_argument("folder", metavar="FOLDER", help="a Hugging Face LLaMA folder")
    score.add_argument("--text", help="the text to score, after BOS (default: a page of English)")
    score.add_argument("--ids", nargs="+", metavar="ID", help="token ids to score, as they are")
    _add_common(score)
    return parser
