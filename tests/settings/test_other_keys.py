"""Keys of a trainer that are none of our settings."""

import pickle
import shutil

import pytest

import streamconv
from tests.support import CASES, DATA, config_of, edit, fill
from tests.support.checkpoints import SETTINGS, random_params, save


@pytest.fixture
def run(tmp_path):
    return save(tmp_path / "run/streaming_params", random_params()).parent


def with_metadata(run, declared=None, **keys):
    flags = {f"llama.{key}": None for key in ("hidden_size", *declared)} if declared is not None else {}
    (run / "metadata.pkl").write_bytes(pickle.dumps({"variant": flags, "llama_config": SETTINGS | keys}))
    return run


@pytest.mark.parametrize("declared", [None, ["use_alibi", "mem_layers"]])
def test_an_unknown_key_stops_the_command_until_it_is_called_harmless(cli, run, out, declared):
    with_metadata(run, declared, use_alibi=True, mem_layers=[1])
    cli("convert", run, out).refused("use_alibi = True", "--ignore-key use_alibi --ignore-key mem_layers")
    cli("to-easylm", run, out, "--ignore-key=use_alibi").refused("mem_layers")
    assert cli("convert", run, out, "--ignore-key=Use_Alibi", "--ignore-key=mem_layers").code == 0
    assert "Not compared: whether use_alibi" in cli("verify", run, out).out
    assert "use_alibi" not in config_of(out)


@pytest.mark.parametrize("value", [None, "", "none", [], {}])
def test_a_key_that_has_no_value_raises_no_alarm(run, value):
    assert streamconv.inspect(with_metadata(run, ["novel"], novel=value)).problem is None


def test_nor_does_one_that_a_json_brought_in(run, tmp_path):
    assert streamconv.inspect(with_metadata(run, [], novel=3)).problem is None
    config = fill(tmp_path, {"config.json": {"novel": 3}})
    assert streamconv.inspect(with_metadata(run, novel=3), config=config).problem is None


def test_a_trainers_json_is_asked_about_too(cli, run, tmp_path, out):
    fill(tmp_path, {"trainer.json": SETTINGS | {"max_sequence_length": 64, "novel": 3}})
    cli("convert", run, out, "--config", tmp_path / "trainer.json").refused("novel = 3 (--config)")


def test_pos_interpolation_is_a_scaling(out):
    streamconv.convert(CASES / "pos_interpolation/run", out)
    assert config_of(out)["rope_scaling"] == {"type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        ("standard", None),
        ("yarn", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
    ],
)
def test_its_other_kinds(cli, run, out, kind, scaling):
    lengths = {"max_sequence_length": 64, "orig_sequence_length": 16}
    with_metadata(run, pos_interpolation=kind, **lengths)
    assert streamconv.inspect(run).settings["rope_scaling"].value == scaling
    cli("convert", with_metadata(run, pos_interpolation="ntk", **lengths), out).refused(
        "pos_interpolation must"
    )


def test_a_key_from_the_update_flag_is_asked_about(cli, run, out):
    flags = {"llama.hidden_size": None, "update_llama_config": "dict(logit_cap=30)"}
    metadata = {"variant": flags, "llama_config": SETTINGS | {"logit_cap": 30}}
    (run / "metadata.pkl").write_bytes(pickle.dumps(metadata))
    cli("convert", run, out).refused("--ignore-key logit_cap")


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("clip_qkv", 8.0),
        ("sliding_window", 16),
        ("rotary_dim", 4),
        ("causal", False),
        ("lora_use_rslora", True),
        ("use_rope", False),
        ("rope_share", 0),
        ("attention_type", "local"),
    ],
)
def test_a_key_that_this_conversion_does_not_use_is_asked_about(cli, run, out, key, value, is_listed):
    with_metadata(run, [key] if is_listed else None, max_sequence_length=64, **{key: value})
    cli("convert", run, out).refused(f"{key} = {value!r}", f"--ignore-key {key}")
    assert cli("convert", run, out, "--ignore-key", key).code == 0
    assert f"Not compared: whether {key}" in cli("verify", run, out).out


@pytest.mark.parametrize(
    "keys", [{"causal": True}, {"sliding_window": 64}, {"alibi": False}, {"lora_use_rslora": False}]
)
def test_unless_it_is_harmless_at_its_value(run, keys):
    assert streamconv.inspect(with_metadata(run, keys, max_sequence_length=64, **keys)).problem is None


def test_a_setting_that_a_fork_of_tulu_declares_is_asked_about(run):
    keys = {"use_scaled_rope": False, "rope_scaling": {"type": "linear", "factor": 2}}
    assert "--ignore-key rope_scaling" in streamconv.inspect(with_metadata(run, keys, **keys)).problem


def test_a_stale_key_of_a_config_is_left_out_on_request(cli, tmp_path, out):
    source = shutil.copytree(DATA / "reverse_gqa/hf", tmp_path / "hf")
    edit(source / "config.json", quantization_config={"bits": 4}, own=1, other=2)
    cli("convert", source, out).refused("quantized", "--ignore-key quantization_config")
    assert cli("convert", source, out, "--ignore-key=quantization_config,own").code == 0
    assert config_of(out).keys() & {"quantization_config", "own", "other"} == {"other"}
    assert "whether quantization_config" in cli("verify", source, out).out
    edit(source / "config.json", is_causal=False)
    cli("convert", source, out, "--ignore-key=quantization_config,is_causal").refused("is_causal is False")


@pytest.mark.parametrize(("loaded", "is_asked"), [("7b", True), ("json::config.json", False)])
def test_a_key_from_a_forks_preset_is_asked_about(run, loaded, is_asked):
    flags = {"llama.hidden_size": None, "load_llama_config": loaded}
    (run / "metadata.pkl").write_bytes(
        pickle.dumps({"variant": flags, "llama_config": SETTINGS | {"clip_qkv": 8}})
    )
    assert ("--ignore-key clip_qkv" in str(streamconv.inspect(run).problem)) == is_asked
