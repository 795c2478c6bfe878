"""The record's fields, and what is read from the records of earlier releases."""

import pytest

import streamconv
from streamconv import InputError
from streamconv.conversion.record import parse_record
from tests.support import config_of, fill
from tests.support.checkpoints import naive_conversion, random_params, save_folder


def record(origins=(), value=1, **fields):
    settings = {key: {"value": value, "origin": origin} for key, origin in dict(origins).items()}
    usual = {"format_version": 1, "source": {}, "base": None, "model_type": "llama", "settings": settings}
    return parse_record(usual | {"options": {}, "sha256": {}, "streamconv_version": "0.4.0"} | fields)


def test_an_earlier_record_names_each_option_in_an_origin():
    origins = {"a": "--set", "b": "--rope-layout", "c": "tokenizer", "d": "--base: config.json"}
    origins |= {"e": "transformers' default for --config", "f": "my--model.json"}
    found = record(origins, options={"base": True})
    assert found.from_options == {
        "a": "settings",
        "b": "rope_layout",
        "c": "tokenizer",
        "d": "base",
        "e": "config",
    }
    assert list(found.typed_settings) == list(found.brief()["settings"]) == ["a", "b"]


@pytest.mark.parametrize("option", ["base", "config"])
def test_an_earlier_checkpoint_may_have_its_token_ids_from_another_model(option):
    found = record({"eos_token_id": "--set"}, options={option: True})
    assert found.from_options == {"bos_token_id": option, "eos_token_id": "settings", "pad_token_id": option}


@pytest.mark.parametrize("name", ["../a", "/a", "a\n"])
def test_a_record_names_only_files_in_its_folder(name):
    with pytest.raises(InputError, match="outside its folder"):
        record(sha256={name: ""})


def test_whether_two_records_are_of_the_same_options():
    assert record({"a": "--set"}).has_options_of(record({"a": "--set", "b": "default"}))
    assert not record({"a": "--set"}).has_options_of(record())
    assert not record().has_options_of(record({"a": "--set"}))
    assert not record().has_options_of(record(options={"dtype": "fp16"}))


@pytest.fixture
def source(tmp_path):
    return save_folder(tmp_path / "source", naive_conversion(random_params(layers=1), 4), eos_token_id=3)


def test_the_options_that_are_recorded(source, out):
    options = {"rope_layout": "half", "settings": {"rope_theta": 5}, "max_memory": "64GiB", "dtype": "fp16"}
    streamconv.to_easylm(source, out, no_weight_check=True, **options)
    written = config_of(out.parent, "out.json")["streamconv"]
    assert written["options"] == {"dtype": "fp16", "no_weight_check": True}
    assert written["from_options"] == {"rope_theta": "settings", "rope_layout": "rope_layout"}
    assert written["settings"]["rope_layout"] == {"value": "half", "origin": "--rope-layout"}
    assert written["source"] == {
        "name": "source",
        "size": (source / "model.safetensors").stat().st_size,
        "step": None,
    }


def test_a_folders_own_tokenizer_only_fills_gaps_and_a_bases_has_a_say(source, tmp_path):
    vocabulary = {"model": {"type": "WordLevel", "vocab": {f"t{id}": id for id in range(50)}}}
    files = {"tokenizer.json": vocabulary, "tokenizer_config.json": {"bos_token": "t1", "eos_token": "t2"}}
    base = fill(save_folder(tmp_path / "base", naive_conversion(random_params(layers=1), 4)), files)
    assert streamconv.convert(source, tmp_path / "first", base=base).settings["eos_token_id"].value == 2
    assert config_of(tmp_path / "first", "streamconv.json")["base"] is None  # None of its weights went in.
    own = streamconv.convert(fill(source, files), tmp_path / "second").settings
    assert (own["bos_token_id"].value, own["eos_token_id"].value) == (1, 3)
