#!/usr/bin/env python3
"""Stands in for EasyLM's script of the same name. Works from a clone that has the four dependencies."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from streamconv.cli.main import hf_to_easylm

sys.exit(hf_to_easylm())
