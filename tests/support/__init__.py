import json
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TOOLS = ROOT / ".tools"
FIXTURES = sorted(path.name for path in DATA.iterdir() if path.is_dir())
COMMAND = [sys.executable, "-m", "streamconv"]


def expected(fixture):
    return json.loads((DATA / fixture / "expected.json").read_text())


def arguments(fixture):
    """The fixture's checkpoint and its flags, with full paths."""
    folder, facts = DATA / fixture, expected(fixture)
    flags = [str(folder / arg) if (folder / arg).exists() else arg for arg in facts["args"]]
    return str(folder / facts["checkpoint"]), flags


def contents(folder):
    """Every file under a folder, hidden ones too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
