import os
import shutil
from typing import NamedTuple

import pytest

from streamconv.cli import main
from tests.support import DATA
from tests.support.hub import mock_hub

os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")  # No client looks for a cloud.


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def refused(self, *phrases, code=1):
        """One message, which says these things."""
        assert self.code == code, self.err
        messages = [line for line in self.err.splitlines() if ": error: " in line]
        assert messages == self.err.splitlines()[-1:] != []
        for phrase in phrases:
            assert phrase in messages[0]


def _runner(entry_point, capsys):
    def run(*args):
        capsys.readouterr()
        code = entry_point([str(arg) for arg in args])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def cli(capsys):
    return _runner(main.main, capsys)


@pytest.fixture
def drop_in(capsys):
    return _runner(main.easylm_to_hf, capsys)


@pytest.fixture
def drop_in_back(capsys):
    return _runner(main.hf_to_easylm, capsys)


@pytest.fixture
def hub():
    with mock_hub() as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_folder(tmp_path):
    """A copy of a small run that a test may change."""
    return shutil.copytree(DATA / "gqa", tmp_path / "run")
