#!/usr/bin/env python3
"""Fuzz one of our parsers with atheris: scripts/fuzz.py PARSER [-max_total_time=60 ...]"""

import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

with atheris.instrument_imports(include=["streamconv"]):
    from tests.support.parsers import PARSERS, seeds

if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
    sys.exit(f"{__doc__}\nThe parsers are {', '.join(PARSERS)}")
parser, corpus = sys.argv[1], tempfile.mkdtemp(prefix="streamconv-corpus-")
for number, seed in enumerate(seeds(parser)):
    Path(corpus, f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], corpus, "-timeout=20", *sys.argv[2:]], PARSERS[parser])
atheris.Fuzz()
