"""How folders behave once transformers has loaded them."""

import json
import subprocess
import sys

from tests.support import ROOT, TOOLS

RELEASES = {4: TOOLS / "transformers4/bin/python", 5: sys.executable}


def behaviours(folders, release):
    command = [RELEASES[release], ROOT / "tests/support/probe_folders.py", *folders]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
