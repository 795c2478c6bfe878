"""The GitHub Actions workflow of the docs: its syntax, and its shell steps against a stand-in for the Hub."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import streamconv
from tests.project.test_docs import LEARNED, SAMPLE
from tests.support import ROOT, TOOLS
from tests.support.hub import hub_environment

WORKFLOW = ROOT / "docs/publish-model.yml"
PROGRAMS = TOOLS / "workflow/bin"


def test_actionlint_accepts_it():
    path = {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}  # It runs shellcheck on the steps.
    subprocess.run([PROGRAMS / "actionlint", WORKFLOW], env=os.environ | path, check=True)


@pytest.fixture
def job(hub, tmp_path):
    """Runs the steps as a runner does, and gives the name of the one that failed."""
    workflow = yaml.safe_load(WORKFLOW.read_text())
    install, *steps = (step for step in workflow["jobs"]["publish"]["steps"] if "run" in step)
    assert {"hub", "text"} <= set(re.split(r"\W", install["run"]))
    shutil.copytree(SAMPLE, tmp_path / "run")
    streamconv.convert(SAMPLE, tmp_path / "base", tokenizer=SAMPLE)
    (tmp_path / "held-out.txt").write_text(LEARNED, encoding="utf-8")
    (tmp_path / "temp").mkdir()
    added_paths = tmp_path / "paths"

    def run(**variables):
        added_paths.write_text("")
        of_runner = {
            "RUNNER_TEMP": str(tmp_path / "temp"),
            "GITHUB_PATH": str(added_paths),
            "RETRY_PAUSE": "0",
        }
        own = {"RUN": "run", "BASE": "base", "STEP": "1200"} | variables
        for step in steps:
            paths = [
                *added_paths.read_text().split(),
                Path(sys.executable).parent,
                PROGRAMS,
                os.environ["PATH"],
            ]
            environment = workflow["env"] | hub_environment(hub, tmp_path) | of_runner | own
            environment["PATH"] = os.pathsep.join(map(str, paths))
            done = subprocess.run(["bash", "-ec", step["run"]], cwd=tmp_path, env=environment)
            if done.returncode:
                return step["name"], done.returncode
        return None

    return run


def test_a_good_model_reaches_the_main_branch(job, hub):
    assert job() is None
    repository = hub.repositories["org/model"]
    assert "config.json" in repository.files()
    assert repository.files()["streamconv.json"] == repository.files("candidate")["streamconv.json"]
    assert job() is None


def test_a_high_loss_leaves_the_main_branch_alone(job, hub):
    assert job(MAX_LOSS="0.01") == ("Score the candidate", 1)
    repository = hub.repositories["org/model"]
    assert ("config.json" in repository.files("candidate"), "config.json" in repository.files()) == (
        True,
        False,
    )


@pytest.mark.parametrize(("step", "attempts"), [("5", 1), ("1200", 3)])
def test_only_a_failure_that_may_pass_is_tried_again(job, tmp_path, capfd, step, attempts):
    checkpoint = tmp_path / "run/streaming_params"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])  # As while the trainer saves it.
    assert job(STEP=step) == ("Convert to the candidate branch", 1)
    assert json.loads((tmp_path / "result.json").read_text())["error"]["retry"] is (attempts > 1)
    assert capfd.readouterr().out.count('"error"') == attempts
