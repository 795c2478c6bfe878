"""What pyproject.toml allows, read from there so that the tests cannot fall behind it."""

import re

import tomllib

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def lowest_versions(extra=None):
    """Pins for pip: the required dependencies, and those of one extra, each at its lower bound."""
    requirements = PROJECT["dependencies"] + EXTRAS.get(extra, [])
    return ["==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()) for requirement in requirements]
