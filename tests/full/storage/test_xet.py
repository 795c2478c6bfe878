"""Uploads through the real hf_xet, into the store on a local disk that it has for its own tests."""

import json
import re
import subprocess
import sys

import pytest

import streamconv
from tests.support import COMMAND, DATA
from tests.support.hub import holding, hub_environment

DOWNLOADS = """
import hf_xet, sys
store, xet_hash, size, path = sys.argv[1:]
with hf_xet.XetSession().new_file_download_group(endpoint=store) as group:
    group.start_download_file(hf_xet.XetFileInfo(xet_hash, int(size)), path)
"""


@pytest.fixture
def environment(hub, tmp_path):
    hub.xet_url = f"local://{tmp_path}/store"
    return hub_environment(hub, tmp_path) | {"HF_HUB_DISABLE_XET": "0"}


def convert(environment, *flags):
    command = [*COMMAND, "convert", DATA / "tied", "hf://org/model@next", "--quiet", *flags]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_repository_that_takes_only_xet_names_its_budget_and_gets_the_right_bytes(
    hub, environment, tmp_path, out
):
    repository = holding(hub, {})
    repository.large_mode = "xet"
    refused = convert(environment, "--max-memory=160MiB")
    assert (refused.returncode, "only through Xet" in refused.stderr) == (2, True)
    assert list(repository.branches) == ["main"]

    finished = convert(environment, "--max-memory", re.search(r"works is (\d+MiB)", refused.stderr)[1])
    assert (finished.returncode, finished.stderr, hub.uploads) == (0, "", [])
    streamconv.convert(DATA / "tied", out)
    for shard in (out / f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)):
        committed, copy = json.loads(repository.files("next")[shard.name]), tmp_path / shard.name
        words = [hub.xet_url, committed["oid"], str(committed["size"]), copy]
        subprocess.run([sys.executable, "-c", DOWNLOADS, *words], env=environment, check=True)
        assert copy.read_bytes() == shard.read_bytes()


@pytest.mark.parametrize(("flags", "through_lfs"), [([], 0), (["--max-memory=160MiB"], 3)])
def test_another_repository_gets_lfs_only_in_a_small_budget(hub, environment, flags, through_lfs):
    assert (convert(environment, *flags).returncode, len(hub.uploads)) == (0, through_lfs)
