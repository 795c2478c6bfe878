"""`streamconv`: each command is a thin shell over the function of the same name."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import streamconv
from streamconv import Description, StreamconvError
from streamconv.basics.errors import safe_text
from streamconv.cli.arguments import build_parser, options_in, parse_ids
from streamconv.cli.json_form import json_form
from streamconv.cli.process import say
from streamconv.cli.progress_bar import ProgressBar
from streamconv.cli.reports import lines_of, lines_to_check, note_lines


def run_command(words: Sequence[str]) -> int:
    args = build_parser().parse_args(words)
    options = options_in(args)
    if args.command == "inspect":
        description = streamconv.inspect(args.source, step=args.step, **options)
        if description.error and args.json:
            description.error.result = description
            raise description.error
        _print(description, args.json)
        return 1 if description.problem else 0
    if args.command == "score":
        ids = None if args.ids is None else parse_ids(args.ids)
        texts = {"text": args.text, "text_file": args.text_file, "ids": ids}
        return report(
            partial(streamconv.score, args.folder, max_loss=args.max_loss, **texts, **options), args, True
        )
    if args.command == "verify":
        return report(partial(streamconv.verify, args.source, args.output, step=args.step, **options), args)
    write: Callable[..., Any] = (
        streamconv.convert
        if args.command == "convert"
        else partial(streamconv.to_easylm, trainer=args.trainer)
    )
    options |= {"step": args.step, "overwrite": args.overwrite, "on_start": announcer(args)}
    return report(partial(write, args.source, args.output, **options), args)


def announcer(args: Namespace) -> Callable[[Description], None]:
    said = set[str]()

    def announce(description: Description) -> None:
        # Lost work is worth a line even to someone who asked for quiet.
        lines = note_lines(description.discarded) if args.quiet else list(lines_to_check(description))
        for line in lines:
            if line not in said:  # The steps of a run mostly have the same settings and notes.
                say(line)
        said.clear()
        said.update(lines)

    return announce


def report(command: Callable[..., Any], args: Namespace, even_if_quiet: bool = False) -> int:
    """Run a command with a progress bar, and print its result."""
    prints_lines = even_if_quiet or not args.quiet
    try:
        with nullcontext() if args.quiet else ProgressBar() as bar:
            result = command(on_progress=bar)
    except StreamconvError as error:
        if error.result and prints_lines and not args.json:
            _print(error.result, as_json=False)
        raise
    if args.json or prints_lines:
        _print(result, args.json)
    return 0


def _print(result: object, as_json: bool) -> None:
    if as_json:
        print(json.dumps(json_form(result), indent=2))
    else:
        for line in lines_of(result):
            print(safe_text(line), flush=True)
