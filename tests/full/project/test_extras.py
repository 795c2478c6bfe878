"""Each extra, installed alone, does its job: at the lowest versions that it allows, and at the newest."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import CASES, DATA, ROOT, TOOLS, contents, servers
from tests.support.buckets import DIRECTORY_BUCKET, mock_s3
from tests.support.checkpoints import FLAGS, random_params, save
from tests.support.faulty_server import faulty_server
from tests.support.gcs import mock_gcs
from tests.support.hub import hub_environment, mock_hub
from tests.support.versions import EXTRAS, lowest_versions

OUTPUTS = {
    "s3": ["s3://r2-bucket/model", f"s3://{DIRECTORY_BUCKET}/model"],
    "gcs": ["gs://bucket/model"],
    "hub": ["hf://org/model"],
}


def install(folder, extra, versions):
    """Returns the command. The lowest versions get the oldest Python too."""
    python = TOOLS / "python3.10/bin/python" if versions == "lowest" else sys.executable
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    shutil.copytree(ROOT / "streamconv", folder / "project/streamconv")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "project")
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    pins = lowest_versions(extra) if versions == "lowest" else []
    subprocess.run([*pip, "install", "-q", "--no-compile", f"{folder}/project[{extra}]", *pins], check=True)
    return folder / "venv/bin/streamconv"


@pytest.mark.parametrize("versions", ["lowest", "newest"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_alone_does_its_job(tmp_path, out, extra, versions):
    command = install(tmp_path, extra, versions)
    # Its last shard is large enough to be sent in parts and read in ranges.
    large = save(
        tmp_path / "run/model", random_params(vocab=20_000, hidden=256, ffn=512, layers=1, head_dim=128)
    )
    with faulty_server(contents(large.parent)) as web, mock_hub() as hub, mock_s3() as s3, mock_gcs() as gcs:
        environment = hub_environment(hub, tmp_path) | servers.s3_environment(s3.url)
        environment |= servers.gcs_environment(gcs.url) | {"PYTHONPATH": ""}
        source = f"{web.url}/model" if extra == "http" else large
        if extra == "text":
            jobs = [["convert", DATA / "gqa", out, "--tokenizer", CASES / "pad_token"], ["score", out]]
        else:
            outputs = OUTPUTS.get(extra, [out])
            jobs = [[job, source, output, *FLAGS] for output in outputs for job in ("convert", "verify")]
        for job in jobs:
            finished = subprocess.run(
                [command, *job, "--json"], env=environment, capture_output=True, text=True
            )
            assert (finished.returncode, json.loads(finished.stdout).get("error")) == (0, None)
            assert "Traceback" not in finished.stderr
    shutil.rmtree(tmp_path / "venv")
