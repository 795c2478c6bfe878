"""`streamconv`: each command is a thin shell over the function of the same name."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import cast

import streamconv
from streamconv import Description, Options
from streamconv.cli import reports
from streamconv.cli.arguments import build_parser, parse_ids, parse_settings
from streamconv.cli.process import run, say
from streamconv.cli.progress_bar import ProgressBar


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        args = build_parser().parse_args(argv)
        args.settings = parse_settings(args.set)
        return _COMMANDS[args.command](args)

    return run("streamconv", command)


def _options(args: Namespace) -> Options:
    return cast(Options, {name: getattr(args, name) for name in Options.__annotations__})


def _announce(description: Description) -> None:
    for line in reports.description_lines(description):
        say(line)


def convert_and_report(
    source: str, output: str, options: Options, overwrite: bool, quiet: bool = False, as_json: bool = False
) -> int:
    with ProgressBar() as bar:
        result = streamconv.convert(
            source,
            output,
            overwrite=overwrite,
            on_start=None if quiet else _announce,
            on_progress=None if quiet else bar,
            **options,
        )
    reports.print_result(result, () if quiet else reports.conversion_lines(result), as_json)
    return 0


def _convert(args: Namespace) -> int:
    return convert_and_report(args.source, args.output, _options(args), args.overwrite, args.quiet, args.json)


def _inspect(args: Namespace) -> int:
    description = streamconv.inspect(args.source, **_options(args))
    reports.print_result(description, reports.description_lines(description), args.json)
    return 1 if description.problem else 0


def _verify(args: Namespace) -> int:
    with ProgressBar() as bar:
        result = streamconv.verify(
            args.source, args.output, on_progress=None if args.quiet else bar, **_options(args)
        )
    reports.print_result(result, () if args.quiet else reports.verification_lines(result), args.json)
    return 0


def _score(args: Namespace) -> int:
    ids = None if args.ids is None else parse_ids(args.ids)
    result = streamconv.score(
        args.folder, text=args.text, ids=ids, settings=args.settings, max_memory=args.max_memory
    )
    reports.print_result(result, reports.score_lines(result), args.json)
    return 0


_COMMANDS = {"convert": _convert, "inspect": _inspect, "verify": _verify, "score": _score}
