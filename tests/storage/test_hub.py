"""Reading from and publishing to a mock of the Hub."""

import itertools
import json
import os
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled

import streamconv
from streamconv.basics.sizes import format_size
from streamconv.cli.progress_bar import ProgressBar
from streamconv.storage.connections import Connections
from streamconv.storage.locations import refuse_hub_page
from streamconv.storage.remote import hub_branch, retries
from streamconv.storage.remote.hub_branch import Branch
from streamconv.storage.temporary import MemoryFile
from tests.support import COMMAND, DATA, contents
from tests.support.faulty_server import first
from tests.support.hub import READ_ONLY_TOKEN, TOKEN, holding, hub_environment
from tests.support.states import without_proof

SAMPLE, URL = DATA / "sample", "hf://org/model"


def is_part(request):
    return request.method == "PUT"


def is_commit(request):
    return "/commit/" in request.path


def model_in(repository, branch="main"):
    return {
        name: data
        for name, data in repository.files(branch).items()
        if name not in (".gitattributes", "README.md", ".streamconv-proof")
    }


def test_an_address_is_resolved_once_without_a_range_and_the_token_stays_on_the_hub(hub, run, tmp_path, out):
    streamconv.convert(SAMPLE, tmp_path / "local")
    holding(hub, contents(SAMPLE))
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine")
    count = itertools.count()
    # It expires once.
    hub.cdn.fault = lambda request: 403 if next(count) == 10 else None
    assert run("convert", URL, out).code == 0
    assert contents(out) == contents(tmp_path / "local")
    resolves = [request for request in hub.requests if request.path.endswith("/streaming_params")]
    assert 2 <= len(resolves) <= 4 < 20 < len(hub.cdn.requests)
    assert sum("for=any" not in request.path for request in hub.cdn.requests) == 1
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


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_model_on_the_hub_goes_back_to_easylm(hub, run, out, algorithm):
    holding(hub, contents(DATA / "reverse_gqa/hf"), algorithm)
    assert run("to-easylm", URL, out).code == 0
    assert out.read_bytes() == (DATA / "reverse_gqa/model.easylm").read_bytes()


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


def test_shards_are_sent_side_by_side(hub, run):
    met = threading.Barrier(4)
    seen = itertools.count()
    hub.fault = lambda request: is_part(request) and next(seen) < 4 and met.wait(20) and None
    assert run("convert", SAMPLE, URL).code == 0
    assert not met.broken


def test_an_upload_that_stalls_with_its_body_half_sent_is_given_up(hub, run, monkeypatch):
    monkeypatch.setattr(hub_branch, "STALL_SECONDS", 0.25)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    holding(hub, {})
    hub.part_bytes, hub.fault = 2**30, lambda request: is_part(request) and "stall"
    more_than_sockets_hold = MemoryFile.of(bytes(32 * 2**20))
    with pytest.raises(streamconv.StorageError, match="no answer for"):
        Branch(URL).upload("model.safetensors", more_than_sockets_hold, Connections(1))


@pytest.mark.parametrize("step", ["/revision/", "/tree/", "/preupload/", "/batch", "/commit/"])
def test_no_request_waits_for_ever(hub, run, monkeypatch, step):
    monkeypatch.setattr("streamconv.storage.remote.hub.ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(hub_branch, "STALL_SECONDS", 0.5)
    hub.fault = first(1, lambda request: step in request.path, "stall")
    assert run("convert", DATA / "gqa", URL).code == 0
    assert "config.json" in hub.repositories["org/model"].files()


@pytest.mark.parametrize("step", ["/repos/create", "/branch/", "/commit/"])
def test_a_request_that_timed_out_but_took_effect_is_a_success(hub, run, step):
    hub.part_bytes, hub.fault = 30_000, first(1, lambda request: step in request.path, "late")
    assert run("convert", DATA / "gqa", f"{URL}@next").code == 0
    assert sum(step in request.path for request in hub.requests) >= 2
    assert len(hub.repositories["org/model"].commits) == 2


def test_a_commit_that_timed_out_and_did_not_land_is_no_success(hub, run):
    repository = holding(hub, {})
    hub.fault = lambda request: is_commit(request) and 504
    run("convert", DATA / "gqa", URL).refused("HTTP 504")
    hub.fault = first(1, lambda request: is_commit(request) and repository.commit("main", {"a": b""}), 504)
    run("convert", DATA / "gqa", URL).refused("another commit")


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("/batch", "Private repository storage limit reached, please upgrade your plan"),
        ("/resolve/", "Access to model org/model is restricted and you are not in the authorized list."),
    ],
)
def test_a_full_quota_or_a_gate_is_named_in_the_hubs_words(hub, run, step, reason):
    holding(hub, contents(DATA / "gqa"))
    hub.fault = lambda request: (
        step in request.path and (403, f"{reason} \x1b[2J {TOKEN} https://a/b?sig=SECRET")
    )
    outcome = run("convert", f"{URL}/streaming_params", "hf://org/other")
    outcome.refused(reason)
    assert not re.search(f"credentials|\x1b|SECRET|{TOKEN}", outcome.err)


@pytest.mark.parametrize("words", [["inspect", URL], ["convert", SAMPLE, URL]])
def test_offline_is_answered_without_a_request(hub, tmp_path, words):
    environment = hub_environment(hub, tmp_path) | {"HF_HUB_OFFLINE": "1"}
    finished = subprocess.run([*COMMAND, *words], env=environment, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr.count("\n"), hub.requests) == (1, 1, [])
    assert "HF_HUB_OFFLINE" in finished.stderr


def test_no_setting_of_the_process_changes_even_for_a_moment(hub, run):
    def settings():
        return dict(vars(constants)), dict(os.environ), are_progress_bars_disabled()

    before, during = settings(), []
    hub.fault = lambda _: during.append(settings())
    with ThreadPoolExecutor(3) as executor:
        streamconv.convert(SAMPLE, URL, executor=executor)
    assert during
    assert all(seen == before for seen in (*during, settings()))


def progress_lines(outcome):
    return [
        line for line in outcome.err.splitlines() if re.match(r"\d+%|finishing|publishing|retrying", line)
    ]


def test_progress_tells_of_uploads_and_retries_and_reaches_100_percent_only_at_the_end(hub, run, monkeypatch):
    all_converted, report = threading.Event(), ProgressBar.__call__

    def noting_the_end(bar, done, total):
        report(bar, done, total)
        if done == total:
            all_converted.set()

    commit_fails = first(3, is_commit, 503)
    hub.fault = lambda request: (
        (is_part(request) and all_converted.wait(20) and None) or commit_fails(request)
    )
    monkeypatch.setattr(ProgressBar, "__call__", noting_the_end)
    finishing, *others, last = progress_lines(run("convert", DATA / "tied", URL))
    shards = [
        data for name, data in hub.repositories["org/model"].files().items() if name.endswith("tensors")
    ]
    assert finishing == f"finishing uploads: {format_size(sum(map(len, shards)))} to go"
    assert others == ["publishing", f"retrying {URL}@main (HTTP 503)"]
    assert last.startswith("100%")


def test_a_step_that_fails_never_reaches_100_percent_and_the_next_does(hub, run, run_folder):
    shutil.copy(run_folder / "streaming_params", run_folder / "streaming_params_1")
    hub.fault = first(1, is_part, 403)
    lines = progress_lines(run("convert", run_folder, URL, "--step", "all"))
    assert [line[:4] for line in lines if not line.startswith("finishing")] == ["publ", "100%"]


def test_quiet_says_nothing_of_retries(hub, run):
    hub.fault = first(1, is_commit, 503)
    assert run("convert", SAMPLE, URL, "--quiet") == (0, "", "")


def test_a_commit_to_a_sha256_repository_is_recognized_although_its_reply_was_lost(hub, run):
    repository, hub.fault = holding(hub, {}, "sha256"), first(1, is_commit, "late")
    assert run("convert", SAMPLE, URL, "--tokenizer", SAMPLE).code == 0
    assert json.loads(run("convert", SAMPLE, URL, "--tokenizer", SAMPLE, "--json").out)["already_done"]
    assert (run("verify", SAMPLE, URL).code, len(repository.commits)) == (0, 3)


def test_a_repository_that_takes_only_xet_can_be_read(hub, run, out):
    holding(hub, contents(SAMPLE)).large_mode = "xet"
    assert run("convert", URL, out, "--tokenizer", f"{URL}/tokenizer.model").code == 0
    assert (out / "tokenizer.model").read_bytes() == (SAMPLE / "tokenizer.model").read_bytes()


@pytest.mark.parametrize(
    ("is_private", "room", "is_told"), [(True, 500_000, True), (True, 700_000, False), (False, 0, False)]
)
def test_more_than_a_free_account_may_keep_in_private_is_told_first(hub, run, is_private, room, is_told):
    repository, seen = holding(hub, {}), []
    repository.private, repository.used_bytes = is_private, 100 * 10**9 - room
    streamconv.convert(SAMPLE, URL, on_start=lambda found: seen.extend([list(hub.uploads), str(found.notes)]))
    assert seen[0] == []
    assert ("100 GB in private" in seen[1], "make the repository public" in seen[1]) == (is_told, is_told)
    repository.used_bytes += 10**9
    assert "100 GB" not in run("convert", SAMPLE, URL).err  # A repeat sends nothing.


@pytest.mark.parametrize("mode", ["lfs", "regular"])
def test_no_file_is_left_out_for_being_ignored_by_git_or_small(hub, run, out, mode):
    ignoring = {".gitignore": b"config.json model-00004-of-00004.safetensors"}
    repository = holding(hub, ignoring)
    repository.large_mode = mode
    streamconv.convert(SAMPLE, out)
    assert run("convert", SAMPLE, URL).code == 0
    assert model_in(repository) == contents(out) | ignoring


def test_a_repository_that_takes_only_xet_is_refused_without_it_and_gets_no_branch(hub, run):
    repository = holding(hub, {})
    repository.large_mode = "xet"
    run("convert", SAMPLE, f"{URL}@next").refused("Xet", "HF_HUB_DISABLE_XET")
    assert (list(repository.branches), hub.uploads) == (["main"], [])


def test_a_python_caller_is_told_how_to_do_without_xet_in_a_small_budget(hub, run, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with pytest.raises(streamconv.UsageError, match=r"least that works is \d+MiB.*HF_HUB_DISABLE_XET=1"):
        streamconv.convert(SAMPLE, URL, max_memory="200MiB")
    assert (constants.HF_HUB_DISABLE_XET, hub.repositories) == (False, {})


@pytest.mark.parametrize(
    ("page", "url"),
    [
        ("https://huggingface.co/org/model", URL),
        ("https://HF.co/org/model/tree/main?x=1", URL),
        (
            "https://huggingface.co/datasets/org/runs/blob/v2/a%20b/params",
            "hf://datasets/org/runs@v2/a b/params",
        ),
    ],
)
def test_a_page_is_answered_with_its_url(page, url):
    with pytest.raises(streamconv.UsageError, match=f"write {url}$"):
        refuse_hub_page(page)
    refuse_hub_page("https://huggingface.co/org/model/resolve/main/params")
