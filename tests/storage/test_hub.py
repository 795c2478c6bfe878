"""Reading from and publishing to a mock of the Hub."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec.config
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled

import streamconv
from streamconv.basics.sizes import format_size
from streamconv.cli.progress_bar import ProgressBar
from streamconv.storage.connections import Connections
from streamconv.storage.remote import retries
from streamconv.storage.remote.hub_branch import Branch, announced
from streamconv.storage.temporary import MemoryFile
from tests.support import COMMAND, DATA, contents, fill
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
    hub.cdn.fault = lambda request: 403 if next(count) == 20 or "for=any" not in request.path else None
    assert run("convert", URL, out).code == 0
    assert contents(out) == contents(tmp_path / "local")
    resolves = [request for request in hub.requests if request.path.endswith("/streaming_params")]
    assert 2 <= len(resolves) <= 10 < 20 < len(hub.cdn.requests)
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


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_small_file_that_does_not_match_its_checksum(hub, run, out, algorithm):
    holding(hub, contents(SAMPLE), algorithm)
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


UPLOADS_WITH_THE_LIBRARY = """
import pathlib, sys
from huggingface_hub import CommitOperationAdd, HfApi
files = [CommitOperationAdd(path.name, path) for path in pathlib.Path(sys.argv[1]).iterdir()]
HfApi().create_commit("org/model", files, commit_message="Upload")
"""


def test_the_hubs_own_library_sends_the_same_parts_and_the_same_commit(hub, run, tmp_path, out):
    def sent():
        operations = {
            json.dumps(json.loads(line), sort_keys=True) for line in hub.commits_sent[-1].splitlines()[1:]
        }
        return sorted(hub.uploads), operations

    hub.part_bytes, repository = 20_000, holding(hub, {"README.md": b"mine"})
    assert run("convert", SAMPLE, URL).code == 0
    ours, files = sent(), {name: data for name, data in repository.files().items() if name != "README.md"}
    holding(hub, {})
    hub.cdn.files.clear()
    hub.uploads.clear()
    environment = hub_environment(hub, tmp_path) | {
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    subprocess.run(
        [sys.executable, "-c", UPLOADS_WITH_THE_LIBRARY, fill(out, files)], env=environment, check=True
    )
    assert sent() == ours
    assert len(hub.uploads) > 8


def test_parts_are_sent_side_by_side(hub, run):
    hub.part_bytes, met = 10_000, threading.Barrier(4)
    seen = itertools.count()
    hub.fault = lambda request: is_part(request) and next(seen) < 4 and met.wait(20) and None
    assert run("convert", SAMPLE, URL).code == 0
    assert not met.broken


@pytest.mark.parametrize("fault", ["stall", "timed out", "flip", 500])
def test_a_part_that_fails_is_sent_again_alone(hub, run, monkeypatch, fault):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.4)
    hub.part_bytes, hub.fault = 20_000, first(2, is_part, fault)
    assert run("convert", SAMPLE, URL).code == 0
    assert len(hub.uploads) == len(set(hub.uploads)) <= sum(map(is_part, hub.requests)) - 2
    assert run("verify", SAMPLE, URL).code == 0


@pytest.mark.parametrize("uploads", [1, 2])
def test_uploads_share_their_connections_and_one_alone_gets_them_all(hub, run, uploads):
    holding(hub, {})
    sending, counts, all_in_use = [], [], threading.Event()

    def count_parts(request):
        if is_part(request):
            sending.append(request)
            counts.append(len(sending))
            if len(sending) >= 3:
                all_in_use.set()
            all_in_use.wait(10)
            time.sleep(0.05)  # A fourth part would arrive meanwhile.
            sending.remove(request)

    hub.part_bytes, hub.fault, connections = 20_000, count_parts, Connections(3)
    files = [MemoryFile.of(bytes([number]) * 120_000) for number in range(uploads)]
    retries.in_parallel(
        [partial(Branch.at(URL).upload, "a.safetensors", file, connections) for file in files], Connections(2)
    )
    assert (len(counts), max(counts)) == (6 * uploads, 3)


def test_an_upload_that_stalls_with_its_body_half_sent_is_given_up(hub, run, monkeypatch):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.25)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    holding(hub, {})
    hub.part_bytes, hub.fault = 2**30, lambda request: is_part(request) and "stall"
    more_than_sockets_hold = MemoryFile.of(bytes(32 * 2**20))
    with pytest.raises(streamconv.StorageError, match="no answer for"):
        Branch.at(URL).upload("model.safetensors", more_than_sockets_hold, Connections(1))


@pytest.mark.parametrize("step", ["/revision/", "/tree/", "/preupload/", "/batch", "/verify", "/commit/"])
def test_no_request_waits_for_ever(hub, run, monkeypatch, step):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.1)
    hub.fault = first(1, lambda request: step in request.path, "stall")
    assert run("convert", DATA / "gqa", URL).code == 0
    assert "config.json" in hub.repositories["org/model"].files()


@pytest.mark.parametrize("step", ["/repos/create", "/branch/", "/complete_multipart", "/commit/"])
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
        return dict(vars(constants)), dict(os.environ), are_progress_bars_disabled(), dict(fsspec.config.conf)

    before, during = settings(), []
    hub.fault = lambda _: during.append(settings())
    with ThreadPoolExecutor(3) as executor:
        streamconv.convert(SAMPLE, URL, executor=executor)
    assert during
    assert all(seen == before for seen in (*during, settings()))


def test_a_damaged_part_that_the_storage_accepts_is_sent_again(hub, run):
    hub.part_bytes, hub.fault = 20_000, first(2, is_part, "unchecked")
    assert run("convert", SAMPLE, URL).code == 0
    assert run("verify", SAMPLE, URL).code == 0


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


@pytest.mark.parametrize("mode", ["xet", "future", None])
def test_an_unknown_upload_mode_is_refused_before_any_work(hub, run, mode):
    holding(hub, {}).large_mode, started = mode, []
    with pytest.raises(streamconv.StorageError, match=f'upload mode "{mode}".*hf upload'):
        streamconv.convert(SAMPLE, URL, on_start=started.append)
    assert started == hub.uploads == hub.commits_sent == []


def test_a_repository_that_takes_only_xet_can_be_read(hub, run, out):
    holding(hub, contents(SAMPLE)).large_mode = "xet"
    assert run("convert", URL, out, "--tokenizer", f"{URL}/tokenizer.model").code == 0
    assert (out / "tokenizer.model").read_bytes() == (SAMPLE / "tokenizer.model").read_bytes()


@pytest.mark.parametrize("name", ["config.json", "model-00004-of-00004.safetensors"])
def test_a_file_that_git_would_ignore_is_found_before_any_work(hub, run, name):
    holding(hub, {".gitignore": name.encode()})
    run("convert", SAMPLE, URL).refused(name, ".gitignore")
    assert hub.uploads == []


def test_the_last_of_very_many_files_is_asked_about_too(hub, run):
    holding(hub, {".gitignore": b"599"})
    with pytest.raises(streamconv.StorageError, match="will not take 599"):
        Branch.at(URL).prepare(announced({str(number): b"x" for number in range(600)}))


def test_weights_never_go_inline_even_if_the_hub_would_take_them_so(hub, run):
    holding(hub, {}).large_mode = "regular"
    assert run("convert", SAMPLE, URL).code == 0
    lines = map(json.loads, hub.commits_sent[0].splitlines()[1:])
    assert [line["key"] for line in lines if line["value"]["path"].endswith("tensors")] == ["lfsFile"] * 4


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
