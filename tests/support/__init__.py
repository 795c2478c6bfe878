import json
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TOOLS = ROOT / ".tools"
CASES = DATA / "cases"
FIXTURES = sorted(path.parent.name for path in DATA.glob("*/expected.json"))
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


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def fill(folder, files):
    """Each file is given as bytes, as text, or as a document for JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, (bytes, str)) else json.dumps(content)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def model_files(folder):
    """All but the record, which tells how they were made."""
    return {name: content for name, content in contents(folder).items() if name != "streamconv.json"}


def flax_logits(fixture):
    return np.load(DATA / fixture / "logits.npz")
