"""Reading from and publishing to a mock of the Hub, through the real huggingface_hub."""

import itertools
import json
import shutil
import subprocess
import time

import pytest

import streamconv
from tests.conftest import Outcome
from tests.support import COMMAND, DATA, contents
from tests.support.hub import READ_ONLY_TOKEN, TOKEN, Repository, hub_environment
from tests.support.states import without_proof

SAMPLE, URL = DATA / "sample", "hf://org/model"


@pytest.fixture
def run(hub, tmp_path):
    """In a process of its own, as the library reads its endpoint when it is imported."""

    def command(*args, token=TOKEN):
        environment = hub_environment(hub, tmp_path, token)
        finished = subprocess.run([*COMMAND, *args], env=environment, capture_output=True, text=True)
        return Outcome(finished.returncode, finished.stdout, finished.stderr)

    return command


def holding(hub, files):
    repository = hub.repositories["org/model"] = Repository(private=False)
    repository.commit("main", files)
    return repository


def model_in(repository, branch="main"):
    return {
        name: data
        for name, data in repository.files(branch).items()
        if name not in (".gitattributes", "README.md", ".streamconv-proof")
    }


def test_an_address_is_resolved_once_without_a_range_and_the_token_stays_on_the_hub(hub, run, tmp_path, out):
    streamconv.convert(SAMPLE, tmp_path / "local", tokenizer=SAMPLE)
    holding(hub, contents(SAMPLE))
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine")
    count = itertools.count()
    # It expires once.
    hub.cdn.fault = lambda request: 403 if next(count) == 20 or "for=any" not in request.path else None
    assert run("convert", URL, out, "--tokenizer", URL).code == 0
    assert contents(out) == contents(tmp_path / "local")
    resolves = [request for request in hub.requests if request.path.endswith("/streaming_params")]
    assert 2 <= len(resolves) <= 4 < 20 < len(hub.cdn.requests)
    assert all(TOKEN in repr(request.headers) for request in resolves)
    assert TOKEN not in repr(hub.cdn.requests)


def test_the_pause_in_the_rate_limit_header_is_kept(hub, run):
    holding(hub, contents(DATA / "gqa"))
    times = []

    def limit_for_a_second(request):
        times.extend([time.monotonic()] * ("resolve" in request.path))
        return 429 if times and times[-1] < times[0] + 0.9 else None

    hub.fault = limit_for_a_second
    assert run("inspect", f"{URL}/streaming_params").code == 0
    assert sum(moment < times[0] + 0.9 for moment in times) == 1


def test_a_model_on_the_hub_goes_back_to_easylm(hub, run, out):
    holding(hub, contents(DATA / "reverse_gqa/hf"))
    assert run("to-easylm", URL, out).code == 0
    assert out.read_bytes() == (DATA / "reverse_gqa/model.easylm").read_bytes()


def test_a_small_file_that_does_not_match_its_checksum(hub, run, out):
    holding(hub, contents(SAMPLE))
    hub.cdn.fault = lambda _: "flip"
    run("convert", SAMPLE, out, "--tokenizer", f"{URL}/tokenizer.model").refused("checksum")


@pytest.mark.parametrize("url", ["hf://buckets/org/name/file", "hf://model", "hf://collections/a/b"])
def test_an_unknown_kind_of_url(cli, url):
    cli("inspect", url).refused("not a kind of hf:// URL", code=2)


def test_a_new_repository_is_private_and_gets_one_commit_with_a_card(hub, run, out):
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE)
    outcome = run("convert", SAMPLE, URL, "--tokenizer", SAMPLE, "--quiet")
    repository = hub.repositories["org/model"]
    assert (outcome, repository.private, len(repository.commits)) == ((0, "", ""), True, 2)
    assert model_in(repository) == contents(out)
    card = repository.files()["README.md"].decode()
    assert card.startswith("---\nlibrary_name: transformers\npipeline_tag: text-generation\n")
    assert "`streaming_params` at step 1200" in card
    assert "licen" not in card.lower()
    assert run("verify", SAMPLE, URL).code == 0
    assert json.loads(run("convert", SAMPLE, URL, "--json").out)["already_done"]
    assert len(repository.commits) == 2


def test_the_overwrite_rules_of_a_folder_hold(hub, run, out):
    streamconv.convert(SAMPLE, out)
    theirs = {"README.md": b"mine", "notes.txt": b"mine"}
    repository = holding(hub, theirs | {"pytorch_model.bin": b"old", "config.json": b"{}"})
    run("convert", SAMPLE, URL).refused("--overwrite")
    assert (hub.uploads, len(repository.commits)) == ([], 2)
    assert run("convert", SAMPLE, URL, "--overwrite").code == 0
    assert (without_proof(repository.files()), len(repository.commits)) == (theirs | contents(out), 3)


def test_an_interrupted_run_shows_nothing_and_sends_no_shard_twice(hub, run):
    hub.fault = lambda request: 403 if request.path.startswith("/upload") and len(hub.uploads) == 2 else None
    assert run("convert", SAMPLE, f"{URL}@next").code == 1
    repository = hub.repositories["org/model"]
    assert model_in(repository, "next") == {}
    hub.fault = lambda _: None
    assert run("convert", SAMPLE, f"{URL}@next").code == 0
    assert len(hub.uploads) == len(set(hub.uploads)) == 4
    assert (len(model_in(repository, "next")), model_in(repository)) == (8, {})


@pytest.mark.parametrize(("token", "message"), [("", "needs a token"), (READ_ONLY_TOKEN, "HTTP 403")])
def test_a_missing_token_or_permission_is_found_before_any_work(hub, run, token, message):
    holding(hub, {})
    outcome = run("convert", SAMPLE, URL, token=token)
    outcome.refused(message)
    assert outcome.err.count("\n") == 1


def test_a_commit_by_someone_else_is_not_overwritten(hub, run):
    repository = holding(hub, {})
    hub.fault = lambda request: (
        request.path.startswith("/upload") and not repository.commit("main", {"config.json": b"{}"})
    )
    run("convert", SAMPLE, URL).refused("another commit")
    assert repository.files() == {"config.json": b"{}"}


def test_each_step_is_a_branch(hub, run, run_folder):
    repository = holding(hub, {"model.safetensors": b"main's own"})
    shutil.copy(run_folder / "streaming_params", run_folder / "streaming_params_1")
    assert run("convert", run_folder, URL, "--step", "all").code == 0
    steps = {
        branch: json.loads(repository.files(branch)["streamconv.json"])["source"]["step"]
        for branch in ("step-1", "step-2")
    }
    assert steps == {"step-1": 1, "step-2": 2}
    assert repository.files() == {"model.safetensors": b"main's own"}
    assert "model.safetensors" not in repository.files("step-1")
