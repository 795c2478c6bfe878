"""A new setting, tokenizer or template changes small files only, and only with --overwrite."""

# ruff: noqa: F811
import itertools
import json
from contextlib import suppress

import pytest

import streamconv
from streamconv import InputError, StorageError
from tests.output.test_crashes import Faults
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


def test_overwrite_replaces_small_files_and_the_shards_stay(tmp_path, out, chat):
    streamconv.convert(SAMPLE, out)
    shards = identities(out.glob("*.safetensors"))
    for number, options in enumerate([{"tokenizer": SAMPLE}, chat, {"tokenizer": SAMPLE}]):
        result = streamconv.convert(SAMPLE, out, overwrite=True, **options)
        streamconv.convert(SAMPLE, tmp_path / str(number), **options)
        assert (contents(out), result.already_done) == (contents(tmp_path / str(number)), False)
    assert identities(out.glob("*.safetensors")) == shards


@pytest.mark.parametrize(
    ("left_out", "lost"),
    [("chat_template", "tokenizer_config.json"), ("settings", "config.json, tokenizer_config.json")],
)
def test_a_repeat_without_an_option_loses_nothing(out, chat, left_out, lost):
    streamconv.convert(SAMPLE, out, **chat)
    before = contents(out)
    with pytest.raises(InputError, match=f"would change or remove {lost}. Pass --overwrite"):
        streamconv.convert(SAMPLE, out, **chat | {left_out: None})
    assert contents(out) == before


def test_the_hint_about_a_missing_tokenizer_works_as_it_is_written(cli, out):
    assert "repeat the command with --tokenizer and --overwrite" in cli("convert", DATA / "tied", out).out
    assert cli("convert", DATA / "tied", out, "--tokenizer", SAMPLE, "--overwrite").code == 0
    assert config_of(out)["eos_token_id"] == 2


def test_a_command_without_a_tokenizer_leaves_the_one_in_output(out, chat):
    streamconv.convert(SAMPLE, out, **chat)
    before = contents(out)
    assert streamconv.convert(SAMPLE, out, **LONGER).already_done
    assert streamconv.convert(SAMPLE, out, tokenizer=out, **LONGER).already_done
    result = streamconv.convert(SAMPLE, out, overwrite=True)
    assert result.settings["eos_token_id"].origin == "tokenizer"
    assert {name for name in before if before[name] != contents(out)[name]} == {
        "config.json",
        "streamconv.json",
    }
    streamconv.verify(SAMPLE, out)


@pytest.fixture
def of_another_release(out, chat):
    """It wrote config.json and the tokenizer's config in its own way."""
    streamconv.convert(SAMPLE, out, **chat)
    for name in ("config.json", "tokenizer_config.json"):
        edit(out / name, since_dropped=1)
    edit(out / "streamconv.json", streamconv_version="0.4.9")
    return contents(out)


def test_another_releases_small_files_stay_under_the_same_options(tmp_path, out, chat, of_another_release):
    result = streamconv.convert(SAMPLE, out, **chat)
    assert (result.already_done, contents(out)) == (True, of_another_release)
    assert "streamconv 0.4.9 wrote OUTPUT with these options" in result.notes[-1]
    streamconv.convert(SAMPLE, out, overwrite=True, **chat)
    streamconv.convert(SAMPLE, tmp_path / "fresh", **chat)
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    "change", ["no setting", "setting", "template", "no template", "shard", "stale weights"]
)
def test_but_not_if_anything_else_differs(out, chat, of_another_release, change):
    if change == "shard":
        flip_bit(out, "model.layers.1.self_attn.v_proj.weight", (3, 3))
    elif change == "stale weights":
        fill(out, {"model.safetensors": "old"})
    elif change == "template":
        chat["chat_template"].write_text(TEMPLATE + " ")
    changes = {
        "no setting": {"settings": None},
        "setting": {"settings": {"max_position_embeddings": 778}},
        "no template": {"chat_template": None},
    }
    with pytest.raises(InputError, match="--overwrite"):
        streamconv.convert(SAMPLE, out, **chat | changes.get(change, {}))


@pytest.mark.parametrize(
    "theirs",
    ["config.json", "tokenizer_config.json", "special_tokens_map.json", "model.safetensors.index.json"],
)
def test_a_file_that_was_edited_or_added_takes_overwrite(tmp_path, out, chat, theirs):
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE)
    before, shards = contents(fill(out, {theirs: {"mine": 1}})), identities(out.glob("*.safetensors"))
    with pytest.raises(InputError, match=f"holds this model's weights.* {theirs}"):
        streamconv.convert(SAMPLE, out, **chat)
    assert contents(out) == before
    streamconv.convert(SAMPLE, out, overwrite=True, **chat)
    streamconv.convert(SAMPLE, tmp_path / "fresh", **chat)
    assert (contents(out), identities(out.glob("*.safetensors"))) == (contents(tmp_path / "fresh"), shards)


@pytest.mark.parametrize("record", [b"", b"[]", b"{}", b"7", b'{"streamconv": 7}', b"[" * 100_000])
def test_an_unsound_record_is_no_other_releases(out, record):
    streamconv.convert(SAMPLE, out)
    with pytest.raises(InputError, match=r"this model's weights.* config\.json\."):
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


def test_a_small_change_that_fails_at_any_call_is_finished_by_the_same_command(tmp_path, chat):
    streamconv.convert(SAMPLE, tmp_path / "old", tokenizer=SAMPLE)
    streamconv.convert(SAMPLE, tmp_path / "new", **chat)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for nth in itertools.count(1, 2):
        out = fill(tmp_path / str(nth), old)
        with pytest.MonkeyPatch.context() as patch, suppress(StorageError):
            faults = Faults(patch, nth, fatal=True)
            streamconv.convert(SAMPLE, out, overwrite=True, **chat)
        assert_old_new_or_nothing(contents(out), old, new)
        assert streamconv.convert(SAMPLE, out, overwrite=True, **chat).resumed_shards == 4
        assert visible(contents(out)) == new
        if faults.calls < nth:
            break
    assert nth > 30


def test_a_new_setting_replaces_only_the_json_beside_a_checkpoint(tmp_path):
    checkpoint = tmp_path / "changed/model"
    streamconv.to_easylm(FOLDER, checkpoint)
    before = identities([checkpoint])
    with pytest.raises(InputError, match=r"change or remove model\.json\."):
        streamconv.to_easylm(FOLDER, checkpoint, **LONGER)
    streamconv.to_easylm(FOLDER, checkpoint, overwrite=True, **LONGER)
    streamconv.to_easylm(FOLDER, tmp_path / "fresh/model", **LONGER)
    assert (identities([checkpoint]), contents(checkpoint.parent)) == (before, contents(tmp_path / "fresh"))


def test_an_edited_json_beside_a_checkpoint_takes_overwrite(out):
    streamconv.to_easylm(FOLDER, out)
    before = identities([out])
    edit(out.with_suffix(".json"), mine=1)
    with pytest.raises(InputError, match=r"holds this model's weights.* out\.json\."):
        streamconv.to_easylm(FOLDER, out)
    streamconv.to_easylm(FOLDER, out, overwrite=True)
    assert ("mine" in config_of(out.parent, "out.json"), identities([out])) == (False, before)


def test_on_the_hub_it_is_one_commit_and_the_shards_stay(hub, run, out, chat):
    streamconv.convert(SAMPLE, URL)
    repository = hub.repositories["org/model"]
    commits = len(repository.commits)
    result = streamconv.convert(SAMPLE, URL, overwrite=True, **chat)
    streamconv.convert(SAMPLE, out, **chat)
    assert (model_in(repository), len(repository.commits)) == (contents(out), commits + 1)
    assert result.resumed_shards == 4
    assert b"777" in repository.files()["README.md"]

    for name in ("tokenizer_config.json", "config.json"):
        edited = json.dumps(json.loads(repository.files()[name]) | {"mine": 1}).encode()
        repository.commit("main", repository.files() | {name: edited})
        with pytest.raises(InputError, match=f"holds this model's weights.* {name}"):
            streamconv.convert(SAMPLE, URL, **chat)
    assert streamconv.convert(SAMPLE, URL, overwrite=True, **chat).resumed_shards == 4
    assert model_in(repository) == contents(out)


def test_another_base_is_not_the_same_option_as_another_releases(tmp_path, out, chat):
    streamconv.convert(SAMPLE, tmp_path / "plain", tokenizer=SAMPLE)
    streamconv.convert(SAMPLE, tmp_path / "tuned", **chat | {"settings": None})
    streamconv.convert(SAMPLE, out, base=tmp_path / "plain")
    edit(out / "streamconv.json", streamconv_version="0.4.9")
    with pytest.raises(InputError, match=r"change or remove tokenizer_config\.json"):
        streamconv.convert(SAMPLE, out, base=tmp_path / "tuned")


@pytest.mark.parametrize(
    ("command", "name", "change"),
    [
        ("convert", "config.json", {"rope_theta": 500_000}),
        ("convert", "generation_config.json", {"temperature": 0.1}),
        ("to-easylm", "config.json", {"rope_theta": 500_000}),
    ],
)
def test_nor_is_a_source_that_now_says_something_else(cli, tmp_path, out, command, name, change):
    streamconv.convert(SAMPLE, source := tmp_path / "hf", settings={"temperature": 0.5})
    cli(command, source, out)
    record = out / "streamconv.json" if command == "convert" else tmp_path / "out.json"
    record.write_text(record.read_text().replace(streamconv.__version__, "0.4.9"))
    edit(source / name, **change)
    cli(command, source, out).refused("would change or remove", "--overwrite")
