"""The programs' entry points. Each takes charge of signals and errors before it imports the rest."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from streamconv.basics import system
from streamconv.cli.process import run


def _start(program: str, module: str, function: str, argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    system.process_is_ours = argv is None
    if argv is None:
        # Our own threads fill the cores, and the matrix library's would only compete with them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return run(
        program,
        lambda: getattr(import_module(f"streamconv.cli.{module}"), function)(words),
        "--json" in words,
    )


def main(argv: Sequence[str] | None = None) -> int:
    return _start("streamconv", "shell", "run_command", argv)


def easylm_to_hf(argv: Sequence[str] | None = None) -> int:
    return _start("convert_easylm_to_hf", "dropin", "convert_easylm_to_hf", argv)


def hf_to_easylm(argv: Sequence[str] | None = None) -> int:
    return _start("convert_hf_to_easylm", "dropin", "convert_hf_to_easylm", argv)
