"""The flags of `streamconv`."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from streamconv import UsageError, __version__
from streamconv.settings.options import FLAGS, IMPORT_FLAGS, Group, flag_of

_SOURCE = (
    "a checkpoint, a training run's folder, a Hugging Face folder, a PEFT adapter or Meta's files: a path, "
    "or an https, gs, s3 or hf URL"
)


class _Once(argparse.Action):
    """Stores a flag's value. argparse's own action would let the last of two win in silence."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        earlier = vars(args).setdefault("given_so_far", {}).setdefault(self.dest, value)
        if earlier != value:
            raise UsageError(f"{flag} is given twice, as {earlier} and as {value}; give it once")
        setattr(args, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, *, example: str, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            epilog=f"example:\n  {example}", formatter_class=formatter, allow_abbrev=False, **options
        )
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def add_options(self, names: Iterable[str]) -> None:
        """Flags for these options of the Python functions, and the flags that every command has."""
        groups: dict[Group, Any] = {group: self.add_argument_group(group.value) for group in Group}
        groups[Group.USUAL] = self
        for name in names:
            flag = FLAGS[name]
            kind: dict[str, str | None] = {"action": "store_true"}
            if flag.metavar:
                kind = {
                    "action": "append" if name in ("settings", "ignore_key", "ignore_file") else None,
                    "metavar": flag.metavar,
                }
            groups[flag.group].add_argument(flag_of(name), dest=name, help=flag.help, **kind)
        self.add_argument("--json", action="store_true", help="print the result, or the failure, as JSON")
        self.add_argument("--quiet", action="store_true", help="print no progress and no summary")


def options_in(args: argparse.Namespace) -> Any:
    given = {name: getattr(args, name) for name in FLAGS if hasattr(args, name)}
    return given | {"settings": _parse_settings(given.get("settings") or ())}


def parse_value(text: str) -> Any:
    """JSON where it is JSON. The check of each setting reads the other spellings of numbers and flags."""
    if text.strip().lower() in ("none", "null"):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()


def _parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}")
        parsed = parse_value(value)
        earlier = settings.setdefault(key.strip().lower(), parsed)
        if earlier is not parsed and earlier != parsed:
            raise UsageError(f"--set {key} is given twice, with different values; give it once")
    return settings


def parse_ids(words: Iterable[str]) -> list[int]:
    ids = re.findall(r"[^\s,\[\]]+", " ".join(words))
    if not all(re.fullmatch(r"[0-9]{1,18}", id) for id in ids):
        raise UsageError("--ids takes whole numbers, separated by spaces or commas")
    return [int(id) for id in ids]


def build_parser() -> Parser:
    to_hf = "streamconv convert run hf --base hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    parser = Parser(
        prog="streamconv", description="Convert checkpoints between EasyLM and Hugging Face.", example=to_hf
    )
    parser.add_argument("--version", action="version", version=f"streamconv {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, example: str, **operands: str) -> Parser:
        added = commands.add_parser(name, help=summary, description=summary, example=example)
        for operand, meaning in operands.items():
            added.add_argument(operand, metavar=operand.upper(), help=meaning)
        return added

    convert = command(
        "convert",
        "write a model as a Hugging Face folder; repeat the command to resume",
        to_hf,
        source=_SOURCE,
        output="a folder, an s3 or gs URL, or hf://OWNER/REPO[@BRANCH]",
    )
    to_easylm = command(
        "to-easylm",
        "write a model as an EasyLM checkpoint; repeat the command to resume",
        "streamconv to-easylm hf://HuggingFaceTB/SmolLM2-135M-Instruct base.easylm",
        source=_SOURCE,
        output="the checkpoint to write: a path, or an s3 or gs URL",
    )
    inspect = command(
        "inspect",
        "describe a model or a training run, and what converting it would write",
        "streamconv inspect run --step latest",
        source=_SOURCE,
    )
    verify = command(
        "verify",
        "check that OUTPUT holds exactly what SOURCE gives",
        "streamconv verify run hf",
        source=_SOURCE,
        output="the folder or the checkpoint that was made from SOURCE",
    )
    for each in (convert, inspect, verify):
        each.add_argument(
            "--step",
            metavar="N|latest|all|milestones",
            help="which of a run's checkpoints. all and milestones use OUTPUT/step-N; milestones leaves out "
            "the save that the trainer overwrites",
        )
        # The others accept it so that one list of flags serves all three commands.
        replace = "replace files that are already in OUTPUT" if each is convert else argparse.SUPPRESS
        each.add_argument("--overwrite", action="store_true", help=replace)
        each.add_options(FLAGS)
    to_easylm.add_argument("--step", metavar="N|latest", help="which of a run's checkpoints")
    to_easylm.add_argument(
        "--overwrite", action="store_true", help="replace OUTPUT and the files beside it if they differ"
    )
    to_easylm.add_argument(
        "--trainer", metavar="NAME", help="the trainer whose command is printed, such as tulu or easylm-2024"
    )
    to_easylm.add_options(IMPORT_FLAGS)

    score = command(
        "score",
        "run a converted model on a text and print its loss",
        "streamconv score hf --text-file held-out.txt --max-loss 2.5",
        folder="a Hugging Face folder",
    )
    score.add_argument("--text", help="the text to score, after BOS (default: a page of English)")
    score.add_argument("--text-file", metavar="FILE", help="the same, from a UTF-8 file")
    score.add_argument("--ids", nargs="+", metavar="ID", help="token ids to score, as they are")
    score.add_argument("--max-loss", type=float, metavar="X", help="exit with 1 if the loss is above this")
    score.add_options(["settings", "max_memory"])
    return parser
