"""The README's loop and the recipes, taken from the pages and run as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import streamconv
from tests.support import DATA, ROOT, config_of, contents
from tests.support.checkpoints import assert_same_tensors, load, load_tensors
from tests.support.hub import Repository, hub_environment

SAMPLE = DATA / "sample"
LEARNED = "The grey wolf sleeps by the lake. In Finnish: Harmaa susi nukkuu järvellä."


def block(page, heading, language="sh"):
    section = (ROOT / page).read_text(encoding="utf-8").split(f"# {heading}\n", 1)[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def shell(hub, tmp_path):
    """In a folder that holds the sample as a run, and a text."""
    shutil.copytree(SAMPLE, tmp_path / "run")
    (tmp_path / "held-out.txt").write_text(LEARNED, encoding="utf-8")

    def run(script, **variables):
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        environment = hub_environment(hub, tmp_path) | path | variables
        return subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment).returncode

    return run


@pytest.fixture
def base(tmp_path):
    streamconv.convert(SAMPLE, tmp_path / "base", tokenizer=SAMPLE / "tokenizer.model")
    (tmp_path / "base/streamconv.json").unlink()
    return tmp_path / "base"


def test_all_of_the_readme_in_order_in_one_folder(shell, hub, base, tmp_path):
    """The sample stands in for the published models. tests/full runs the first commands on the real one."""
    for name in ("org/base", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        hub.repositories[name] = Repository(private=False)
        hub.repositories[name].commit("main", {name: hub.keep(data) for name, data in contents(base).items()})
    # As a trainer leaves it: in the logger's subfolder, with a milestone.
    (tmp_path / "run").rename(tmp_path / "id")
    run = shutil.copytree(tmp_path / "id", tmp_path / "run/77c4a52f")
    shutil.copy(run / "streaming_params", run / "streaming_params_1000")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    # .ci/run runs the lines that install or test.
    commands = [line for line in "".join(blocks).splitlines() if not line.startswith(("pip ", "scripts/"))]
    assert shell("\n".join(commands)) == 0
    assert_same_tensors(load(tmp_path / "start.easylm"), load(SAMPLE / "streaming_params"))
    assert_same_tensors(load_tensors(tmp_path / "hf"), load_tensors(base))
    assert hub.repositories["org/tuned"].files().keys() >= contents(tmp_path / "tuned").keys()


def test_a_model_trained_from_scratch(shell, tmp_path):
    template = "{% for message in messages %}[INST] {{ message.content }} [/INST]{{ eos_token }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template)
    shutil.copy(SAMPLE / "tokenizer.model", tmp_path)
    assert shell(block("docs/recipes.md", "A model trained from scratch")) == 0
    assert config_of(tmp_path / "hf", "tokenizer_config.json")["chat_template"] == template


def test_milestones(shell, base, tmp_path):
    for step in (1000, 2000):
        shutil.copy(SAMPLE / "streaming_params", tmp_path / f"run/streaming_params_{step}")
    assert shell(block("docs/recipes.md", "Milestones")) == 0
    assert sorted(os.listdir(tmp_path / "models")) == ["step-1000", "step-2000"]


def test_a_published_checkpoint(shell, base, tmp_path):
    shutil.copy(SAMPLE / "streaming_params", tmp_path / "published.easylm")
    assert shell(block("docs/recipes.md", "A published checkpoint without metadata")) == 0
    assert config_of(tmp_path / "hf") == config_of(base)
    assert_same_tensors(load_tensors(tmp_path / "hf"), load_tensors(base))


def test_the_python_example(tmp_path, monkeypatch, capsys):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    exec(block("docs/python.md", "Python API", "python"), {})
    assert capsys.readouterr().out.startswith("304560 fixed in the trainer\n")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                anchor
            )
