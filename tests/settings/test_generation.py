"""What a folder's generation config keeps, and what changes it."""

import shutil

import pytest

import streamconv
from tests.support import CASES, DATA, config_of

GENERATION = "generation_config.json"


def test_a_known_mistake_is_corrected_in_every_file(out):
    notes = streamconv.convert(CASES / "early_ids_twice/hf", out).notes
    for name in ("config.json", GENERATION):
        assert (config_of(out, name)["bos_token_id"], config_of(out, name)["eos_token_id"]) == (1, 2)
    assert any("bos_token_id is 1 in place of 0, eos_token_id is 2 in place of 1" in note for note in notes)


def test_sampling_in_the_config_becomes_the_generation_config(out):
    source = CASES / "sampling_in_config/hf"
    streamconv.convert(source, out)
    for key in ("do_sample", "temperature"):
        assert config_of(out, GENERATION)[key] == config_of(source)[key]
        assert key not in config_of(out)
    streamconv.verify(source, out)


def test_its_own_end_tokens_stay(tmp_path, out):
    source = shutil.copytree(DATA / "reverse_gqa/hf", tmp_path / "hf")
    (source / GENERATION).write_text('{"bos_token_id": 1, "eos_token_id": 7, "own": [1]}')
    assert streamconv.convert(source, out).notes == []
    assert config_of(out, GENERATION) == config_of(source, GENERATION)


def test_set_changes_sampling_and_no_shard(cli, out):
    source = CASES / "sampling_in_config/hf"
    streamconv.convert(source, out)
    shards = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    assert cli("convert", source, out, "--set=Temperature=0.25", "--set=top_p=null", "--overwrite").code == 0
    assert config_of(out, GENERATION)["temperature"] == 0.25
    assert "top_p" not in config_of(out, GENERATION)
    assert shards == {path: path.stat().st_mtime_ns for path in shards}
    assert "temperature" in streamconv.verify(source, out).unchecked_settings
    cli("verify", source, out, "--set=temperature=0.5").refused("0.25 for temperature")
    assert "ignores top_k" in cli("convert", DATA / "gqa", out / "other", "--set=top_k=5").err


@pytest.mark.parametrize("setting", ["temperature=0", "top_p=2", "top_k=0.5", "do_sample=perhaps"])
def test_a_bad_value_is_refused(cli, out, setting):
    cli("convert", DATA / "gqa", out, "--set", setting).refused("must be", code=2)


def test_a_checkpoint_has_no_place_for_it(cli, out):
    cli("to-easylm", DATA / "gqa", out, "--set=temperature=1").refused("only to a Hugging Face model", code=2)


def test_inspect_takes_the_sampling_keys_for_a_folder():
    found = streamconv.inspect(DATA / "reverse_gqa/hf", settings={"temperature": 0.7})
    assert (found.problem, found.settings["temperature"].value) == (None, 0.7)


def test_token_ids_become_whole_numbers_however_they_were_saved(tmp_path, out):
    source = shutil.copytree(DATA / "reverse_gqa/hf", tmp_path / "hf")
    (source / GENERATION).write_text('{"bos_token_id": 1.0, "eos_token_id": ["2", 7]}')
    streamconv.convert(source, out)
    assert repr(config_of(out, GENERATION)) == "{'bos_token_id': 1, 'eos_token_id': [2, 7]}"


def test_sampling_in_the_config_survives_a_generation_config_that_was_made_from_it(tmp_path, out):
    source = shutil.copytree(CASES / "sampling_in_config/hf", tmp_path / "hf")
    (source / GENERATION).write_text('{"_from_model_config": true}')
    assert any("config.json is taken" in note for note in streamconv.convert(source, out).notes)
    assert config_of(out, GENERATION)["temperature"] == config_of(source)["temperature"]


def test_a_note_says_that_the_bases_way_of_generating_is_taken(tmp_path, out):
    base = CASES / "sampling_in_config/hf"
    source = shutil.copytree(base, tmp_path / "hf")
    (source / GENERATION).write_text("{}")
    assert any(
        "sets no way of generating" in note for note in streamconv.convert(source, out, base=base).notes
    )


def test_verify_misses_a_sampling_key_that_it_is_given(cli, out):
    streamconv.convert(DATA / "gqa", out)
    cli("verify", DATA / "gqa", out, "--set=temperature=0.1").refused("null for temperature")


def test_a_typed_padding_token_reaches_the_tokenizer(cli, out):
    sample = DATA / "sample"
    streamconv.convert(sample, out, tokenizer=sample, settings={"pad_token_id": 0})
    assert (config_of(out)["pad_token_id"], config_of(out, GENERATION)["pad_token_id"]) == (0, 0)
    assert config_of(out, "tokenizer_config.json")["pad_token"] == "<unk>"
    assert streamconv.verify(sample, out, tokenizer=sample).unchecked_files == []
    cli("convert", sample, out, "--tokenizer", sample, "--set=pad_token_id=400").refused("not a special")


def test_a_reward_folders_padding_can_be_removed(tmp_path, out):
    streamconv.convert(DATA / "reward", tmp_path / "hf", settings={"pad_token_id": 0})
    streamconv.convert(tmp_path / "hf", out, settings={"pad_token_id": None})
    assert "pad_token_id" not in config_of(out)
