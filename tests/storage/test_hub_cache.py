"""The Hub's local cache, which huggingface_hub itself fills from the mock."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

import streamconv
from streamconv.storage import open_file, open_folder
from tests.support import DATA, contents
from tests.support.hub import holding, hub_environment

URL, MODEL = "hf://org/model", contents(DATA / "reverse_gqa/hf")
WANTED = (DATA / "reverse_gqa/model.easylm").read_bytes()
WEIGHTS = min(name for name in MODEL if name.endswith(".safetensors"))

DOWNLOADS = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download("org/model", ignore_patterns=sys.argv[1:]))
"""


@pytest.fixture
def download(hub, run, tmp_path):
    """Puts the repository into the cache, but for some files, and returns the snapshot's folder."""

    def snapshot(*left_out):
        environment = hub_environment(hub, tmp_path) | {"HF_HUB_DISABLE_XET": "1", "DO_NOT_TRACK": "1"}
        folder = subprocess.check_output(
            [sys.executable, "-c", DOWNLOADS, *left_out], env=environment, text=True
        )
        hub.requests.clear()
        hub.cdn.requests.clear()
        return tmp_path / folder.strip()

    return snapshot


def fetched(hub):
    return [request.path for request in (*hub.requests, *hub.cdn.requests) if request.end]


def state_of(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def with_last_bit_flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_the_output_is_the_same_from_the_hub_from_the_cache_and_offline(
    hub, download, tmp_path, monkeypatch, algorithm
):
    holding(hub, MODEL, algorithm)
    streamconv.to_easylm(URL, tmp_path / "fetched/model")
    assert fetched(hub)
    assert not (tmp_path / "hub").exists()
    download()
    before = state_of(tmp_path / "hub")

    streamconv.to_easylm(URL, tmp_path / "cached/model")
    assert fetched(hub) == []
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    streamconv.to_easylm(URL, tmp_path / "offline/model")
    assert (hub.requests, state_of(tmp_path / "hub")) == ([], before)
    assert contents(tmp_path / "fetched") == contents(tmp_path / "cached") == contents(tmp_path / "offline")
    assert (tmp_path / "offline/model").read_bytes() == WANTED


def test_a_file_of_an_older_commit_is_used_only_when_that_is_asked_for(hub, download):
    repository = holding(hub, {"a.safetensors": b"old"})
    old = download().name
    repository.commit("main", {"a.safetensors": b"new"})
    assert (open_file(f"{URL}@{old}/a.safetensors").read(0, 3), fetched(hub)) == (b"old", [])
    assert open_file(f"{URL}/a.safetensors").read(0, 3) == b"new"


def test_only_what_the_cache_lacks_or_has_cut_short_is_fetched(hub, download, out):
    holding(hub, MODEL)
    snapshot = download()
    (snapshot / WEIGHTS).write_bytes(MODEL[WEIGHTS][:-1])
    (snapshot / "config.json").unlink()
    streamconv.to_easylm(URL, out)
    assert out.read_bytes() == WANTED
    assert len({path.partition("?")[0] for path in fetched(hub)}) == 2


def test_a_conversion_from_a_damaged_copy_is_not_proven_once_the_copy_is_gone(hub, download, tmp_path, out):
    holding(hub, MODEL)
    (download() / WEIGHTS).write_bytes(with_last_bit_flipped(MODEL[WEIGHTS]))
    streamconv.convert(URL, out)
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(streamconv.InputError, match="already holds another model"):
        streamconv.convert(URL, out)


def test_a_cached_copy_of_output_does_not_void_its_proof(hub, run, download):
    assert run("convert", DATA / "gqa", URL).code == 0
    download()
    assert json.loads(run("convert", DATA / "gqa", URL, "--json").out)["already_done"]
    assert len(hub.repositories["org/model"].commits) == 2


def test_a_worker_without_the_cache_fetches_the_same_commit(hub, download, tmp_path):
    repository = holding(hub, {"a.safetensors": b"old"})
    download()
    sent = pickle.dumps(open_file(f"{URL}/a.safetensors"))
    assert (pickle.loads(sent).read(0, 3), fetched(hub)) == (b"old", [])
    shutil.rmtree(tmp_path / "hub")
    repository.commit("main", {"a.safetensors": b"new"})
    assert pickle.loads(sent).read(0, 3) == b"old"


def test_offline_a_file_that_was_left_out_is_not_taken_for_absent(hub, run, download, monkeypatch, out):
    holding(hub, MODEL | {"generation_config.json": b"{}", "notes/a/b.txt": b"x"})
    download("generation_config.json", "notes/*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run("convert", URL, out).refused("generation_config.json is not in the Hub's local cache", "hf download")
    run("inspect", f"{URL}@other").refused("not in the Hub's local cache")
    assert (open_folder(URL).subfolders(), open_folder(URL).files("notes/a")) == (["notes"], {"b.txt": 1})
    assert hub.requests == []


def test_offline_a_cache_without_listings_serves_too(hub, download, tmp_path, monkeypatch, out):
    holding(hub, MODEL)
    shutil.rmtree(download().parents[1] / "trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    streamconv.to_easylm(URL, out)
    assert out.read_bytes() == WANTED
