"""A new setting, tokenizer or template changes small files only, and loses none that are not ours."""

# ruff: noqa: F811
import itertools
import json
import shutil
from contextlib import suppress

import pytest

import streamconv
from streamconv import InputError, StorageError
from tests.output.test_crashes import Faults
from tests.output.test_hub import downloaded
from tests.storage.conftest import run  # noqa: F401
from tests.storage.test_hub import URL, model_in
from tests.support import DATA, config_of, contents, edit, fill
from tests.support.checkpoints import flip_bit
from tests.support.states import assert_old_new_or_nothing, visible

SAMPLE, FOLDER = DATA / "sample", DATA / "reverse_gqa/hf"
TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
LONGER = {"settings": {"max_position_embeddings": 777}}


@pytest.fixture
def chat(tmp_path):
    """Options that change the config and the tokenizer."""
    template = fill(tmp_path, {"chat.jinja": TEMPLATE}) / "chat.jinja"
    return {"tokenizer": SAMPLE, "chat_template": template, **LONGER}


def identities(paths):
    return {path.name: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths}


@pytest.mark.parametrize("overwrite", [False, True])
def test_our_files_follow_the_new_command_and_the_shards_stay(tmp_path, out, chat, overwrite, monkeypatch):
    streamconv.convert(SAMPLE, out)
    shards = identities(out.glob("*.safetensors"))
    if not overwrite:  # The proof does not rest on the small files.
        monkeypatch.setattr("streamconv.output.comparing.differences", None)
    for number, options in enumerate([{"tokenizer": SAMPLE}, chat, {"tokenizer": SAMPLE}]):
        result = streamconv.convert(SAMPLE, out, overwrite=overwrite, **options)
        streamconv.convert(SAMPLE, tmp_path / str(number), **options)
        assert (contents(out), result.already_done) == (contents(tmp_path / str(number)), False)
    assert identities(out.glob("*.safetensors")) == shards
    assert result.notes[-1] == (
        "only small files change: replaced config.json, streamconv.json, tokenizer_config.json"
    )


def test_the_hint_about_a_missing_tokenizer_works_as_it_is_written(cli, out):
    assert "repeat the command with --tokenizer; the weights stay" in cli("convert", SAMPLE, out).out
    assert "added tokenizer.json" in cli("convert", SAMPLE, out, "--tokenizer", SAMPLE).err


@pytest.mark.parametrize(
    "theirs",
    ["config.json", "tokenizer_config.json", "special_tokens_map.json", "model.safetensors.index.json"],
)
def test_a_file_that_was_edited_or_added_takes_overwrite(tmp_path, out, chat, theirs):
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE)
    before, shards = contents(fill(out, {theirs: {"mine": 1}})), identities(out.glob("*.safetensors"))
    with pytest.raises(InputError, match=rf"holds this model's weights.*: {theirs}\. .*removes only those"):
        streamconv.convert(SAMPLE, out, **chat)
    assert contents(out) == before
    streamconv.convert(SAMPLE, out, overwrite=True, **chat)
    streamconv.convert(SAMPLE, tmp_path / "fresh", **chat)
    assert (contents(out), identities(out.glob("*.safetensors"))) == (contents(tmp_path / "fresh"), shards)


@pytest.mark.parametrize("record", [b"", b"[]", b"{}", b"7", b'{"streamconv": 7}', b"[" * 100_000])
def test_without_a_sound_record_nothing_is_ours(out, record):
    streamconv.convert(SAMPLE, out)
    with pytest.raises(InputError, match=r"this model's weights.*: config\.json\."):
        streamconv.convert(SAMPLE, fill(out, {"streamconv.json": record}), **LONGER)


def test_a_record_without_the_config_s_checksum_still_counts_as_done(out):
    streamconv.convert(SAMPLE, out)
    checksums = config_of(out, "streamconv.json")["sha256"]
    edit(out / "streamconv.json", sha256={"generation_config.json": checksums["generation_config.json"]})
    assert streamconv.convert(SAMPLE, out).already_done


@pytest.mark.parametrize("is_edited", [False, True])
def test_weights_are_called_this_model_s_only_once_that_is_known(out, is_edited):
    streamconv.convert(SAMPLE, out)
    flip_bit(out, "model.layers.1.self_attn.v_proj.weight", (3, 3))
    if is_edited:
        edit(out / "config.json", mine=1)
    before = contents(out)
    with pytest.raises(InputError, match="another model"):
        streamconv.convert(SAMPLE, out, **LONGER)
    assert contents(out) == before


def test_a_tokenizer_that_stays_is_ours_only_if_we_wrote_it(out, chat):
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE)
    streamconv.convert(SAMPLE, out, **LONGER)
    streamconv.convert(SAMPLE, out, **chat)

    edit(out / "tokenizer_config.json", mine=1)
    for options in ({}, LONGER):  # Each writes a new record, with the edited file's checksum.
        streamconv.convert(SAMPLE, out, **options)
        streamconv.verify(SAMPLE, out)
    with pytest.raises(InputError, match=r"edited or added: tokenizer_config\.json\."):
        streamconv.convert(SAMPLE, out, **chat)


def test_the_user_s_own_tokenizer_in_the_output_never_becomes_ours(tmp_path, out):
    model = (SAMPLE / "tokenizer.model").read_bytes()
    streamconv.convert(SAMPLE, fill(out, {"tokenizer.model": model}))
    other = fill(tmp_path / "other", {"tokenizer.json": (out / "tokenizer.json").read_bytes()})
    shutil.copy(out / "tokenizer_config.json", other)
    with pytest.raises(InputError, match=r"edited or added: tokenizer\.model\."):
        streamconv.convert(SAMPLE, out, tokenizer=other)


def test_a_small_change_that_fails_at_any_call_is_finished_by_the_same_command(tmp_path, chat):
    streamconv.convert(SAMPLE, tmp_path / "old", tokenizer=SAMPLE)
    streamconv.convert(SAMPLE, tmp_path / "new", **chat)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for nth in itertools.count(1, 2):
        out = fill(tmp_path / str(nth), old)
        with pytest.MonkeyPatch.context() as patch, suppress(StorageError):
            faults = Faults(patch, nth, fatal=True)
            streamconv.convert(SAMPLE, out, **chat)
        assert_old_new_or_nothing(contents(out), old, new)
        assert streamconv.convert(SAMPLE, out, **chat).resumed_shards == 4
        assert visible(contents(out)) == new
        if faults.calls < nth:
            break
    assert nth > 30


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_new_setting_replaces_only_the_json_beside_a_checkpoint(tmp_path, overwrite):
    checkpoint = tmp_path / "changed/model"
    streamconv.to_easylm(FOLDER, checkpoint)
    before = identities([checkpoint])
    result = streamconv.to_easylm(FOLDER, checkpoint, overwrite=overwrite, **LONGER)
    streamconv.to_easylm(FOLDER, tmp_path / "fresh/model", **LONGER)
    assert (identities([checkpoint]), contents(checkpoint.parent)) == (before, contents(tmp_path / "fresh"))
    assert result.notes[-1] == "only small files change: replaced model.json"


def test_an_edited_json_beside_a_checkpoint_takes_overwrite(out):
    streamconv.to_easylm(FOLDER, out)
    before = identities([out])
    edit(out.with_suffix(".json"), mine=1)
    with pytest.raises(InputError, match=r"holds this model's weights.*: out\.json\."):
        streamconv.to_easylm(FOLDER, out)
    streamconv.to_easylm(FOLDER, out, overwrite=True)
    assert ("mine" in config_of(out.parent, "out.json"), identities([out])) == (False, before)


def test_on_the_hub_it_is_one_commit_and_no_shard_is_read(hub, run, out, chat):
    streamconv.convert(SAMPLE, URL)
    repository = hub.repositories["org/model"]
    commits = len(repository.commits)
    result = streamconv.convert(SAMPLE, URL, **chat)
    streamconv.convert(SAMPLE, out, **chat)
    assert (model_in(repository), len(repository.commits)) == (contents(out), commits + 1)
    assert (result.resumed_shards, downloaded(hub)) == (4, 0)
    assert b"777" in repository.files()["README.md"]

    for name in ("tokenizer_config.json", "config.json"):
        edited = json.dumps(json.loads(repository.files()[name]) | {"mine": 1}).encode()
        repository.commit("main", repository.files() | {name: edited})
        with pytest.raises(InputError, match=f"holds this model's weights.* {name}"):
            streamconv.convert(SAMPLE, URL, **chat)
        if name == "tokenizer_config.json":  # It stays, and the new record does not make it ours.
            streamconv.convert(SAMPLE, URL)
            with pytest.raises(InputError, match=f"holds this model's weights.* {name}"):
                streamconv.convert(SAMPLE, URL, **chat)
    assert streamconv.convert(SAMPLE, URL, overwrite=True, **chat).resumed_shards == 4
    assert model_in(repository) == contents(out)
