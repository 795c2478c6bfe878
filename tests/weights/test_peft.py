"""Merging the adapters that we write. tests/full/weights/test_peft.py has peft's own."""

import shutil

import pytest

import streamconv
from tests.support import DATA, config_of, contents, edit, fill
from tests.support.checkpoints import assert_same_tensors, load_tensors
from tests.support.faulty_server import faulty_server

RUN, BASE = DATA / "lora_adapter/checkpoint_40", DATA / "lora_adapter/base"


@pytest.fixture
def adapter(tmp_path):
    streamconv.convert(RUN, tmp_path / "adapter", adapter=True)
    return tmp_path / "adapter"


@pytest.fixture
def base(tmp_path):
    streamconv.convert(BASE, tmp_path / "base", metadata=RUN / "metadata.pkl")
    return tmp_path / "base"


def test_it_gives_what_the_run_gives(adapter, base, tmp_path, out):
    streamconv.convert(RUN, tmp_path / "direct", base=BASE)
    with faulty_server(contents(adapter)) as server:
        streamconv.convert(server.url + "/", out, base=base)
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "direct"))
    streamconv.verify(adapter, out, base=base)
    assert streamconv.convert(adapter, out, base=base).resumed_shards == 3
    found = streamconv.inspect(adapter, base=base)
    assert (found.layout, found.adapter, found.problem) == ("peft", True, None)


def test_its_tokenizer_and_config_come_along(adapter, base, out):
    edit(shutil.copy(base / "config.json", adapter / "config.json"), quantization_config={"bits": 4}, own=1)
    pieces = {f"t{id}": id for id in range(256)}
    fill(adapter, {"tokenizer.json": {"model": {"type": "WordLevel", "vocab": pieces}}})
    streamconv.convert(adapter, out, base=base)
    assert config_of(out, "tokenizer.json")["model"]["vocab"] == pieces
    assert config_of(out)["own"] == 1
    assert "quantization_config" not in config_of(out)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"next_years_key": {"a": 1}}, "next_years_key"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"r": 8}, "gives 8"),
        ({"lora_alpha": None}, "unusable"),
        ({"alpha_pattern": {"(": 1}}, "unusable"),
        ({"target_modules": ["q_proj"]}, "does not adapt"),
        ({"layers_to_transform": 0}, "does not adapt"),
        ({"task_type": "SEQ_CLS"}, "score head"),
    ],
)
def test_a_config_that_cannot_be_followed(cli, adapter, base, out, keys, message):
    edit(adapter / "adapter_config.json", **keys)
    cli("convert", adapter, out, "--base", base).refused(message)


def test_the_wrong_base_or_none(cli, adapter, base, out):
    edit(adapter / "adapter_config.json", base_model_name_or_path="org/name")
    cli("convert", adapter, out).refused("--base", "hf://org/name")
    cli("convert", adapter, out, "--base", DATA / "sample").refused("not an adapter of this base")
    cli("convert", base, out, "--base", adapter).refused("is an adapter")


def test_a_template_without_its_vocabulary_is_not_passed_over(cli, adapter, base, out):
    template = fill(adapter, {"chat_template.jinja": "{{ messages }}"}) / "chat_template.jinja"
    assert "left behind" in cli("convert", adapter, out, "--base", base).err
    vocabulary = {"model": {"type": "WordLevel", "vocab": {f"t{id}": id for id in range(256)}}}
    fill(base, {"tokenizer.json": vocabulary})
    cli("convert", adapter, out, "--base", base).refused("chat_template.jinja but no vocabulary")
    streamconv.convert(adapter, out, base=base, chat_template=template)
    assert config_of(out, "tokenizer_config.json")["chat_template"] == "{{ messages }}"
