"""Telling the families apart, what each leaves open without metadata, and LoRA."""

import pickle
import shutil

import numpy as np
import pytest

import streamconv
from streamconv.families.gemma import Gemma
from streamconv.families.gptj import GptJ
from streamconv.families.olmo import Olmo
from tests.support import DATA, config_of, flax_logits
from tests.support.checkpoints import assert_same_tensors, load, load_tensors, save
from tests.support.hollow import hollow_checkpoint

ADAPTER, BASE = DATA / "lora_adapter/checkpoint_40", DATA / "lora_adapter/base"
# What each refusal asks for in turn, and the answers.
ASKED = {
    "gemma": [{"num_attention_heads": 4, "rms_norm_eps": 1e-6}],
    "gemma_llama_names": [{"model_type": "gemma"}, {"num_attention_heads": 4}],
    "olmo": [{"num_attention_heads": 4, "clip_qkv": 1.5}],
    "gptj": [{"n_head": 4, "rotary_dim": 8, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}],
    "mistral_lora": [{"num_attention_heads": 4, "rms_norm_eps": 1e-5, "rope_theta": 1e4}],
}


def error_of(folder, fixture):
    flax = flax_logits(fixture)
    return np.abs(
        streamconv.score(folder, ids=flax["ids"][0], keep_logits=True).logits - flax["logits"][0]
    ).max()


@pytest.mark.parametrize("fixture", ASKED)
def test_without_metadata_it_asks_for_all_that_is_open(cli, out, fixture):
    flags = [DATA / fixture, out, "--no-metadata", "--dtype=fp32"]
    for answers in ASKED[fixture]:
        cli("convert", *flags).refused(*(f"--set {key}=" for key in answers))
        flags += [f"--set={key}={value}" for key, value in answers.items()]
    assert cli("convert", *flags).code == 0
    assert error_of(out, fixture) < 1e-4
    assert cli("verify", DATA / fixture, out).code == 0


@pytest.mark.parametrize(
    ("family", "size", "typed", "key", "value"),
    [
        (Gemma, "2b", "2B", "num_key_value_heads", 1),
        (Gemma, "7b", "gemma-7b", "head_dim", 256),
        (Olmo, "7b", "17_7b", "clip_qkv", 8),
        (Olmo, "7b", "olmo_7b", "clip_qkv", None),
        (GptJ, "6b", "6b", "rotary_dim", 64),
    ],
)
def test_presets_under_their_trainers_names_and_ours(tmp_path, family, size, typed, key, value):
    found = streamconv.inspect(hollow_checkpoint(tmp_path / "model", size, family), preset=typed)
    assert (found.problem, found.family, found.settings[key].value) == (None, family.title, value)


def test_a_mistral_preset_names_the_family_and_a_bases_window_is_dropped(tmp_path):
    source = hollow_checkpoint(tmp_path / "model", "llama3_8b", vocab=32_000)
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "sliding_window": 4096}')
    for options in ({}, {"config": tmp_path / "config.json"}):
        found = streamconv.inspect(source, preset="mistral_7b", **options)
        assert (found.family, found.settings["sliding_window"].value) == ("Mistral", None)


def test_olmos_eps_gets_a_note(tmp_path, out):
    folder = shutil.copytree(DATA / "olmo", tmp_path / "run")
    config = {"num_attention_heads": 4, "rms_norm_eps": 1e-6}
    (folder / "metadata_40.pkl").write_bytes(pickle.dumps({"olmo_config": config}))
    assert "rms_norm_eps 1e-06" in streamconv.convert(folder, out).notes[0]
    assert config_of(out)["clip_qkv"] is None


@pytest.mark.parametrize("whole_head", [0, None])
def test_gptjs_rotary_dim_of_nothing_is_the_whole_head(tmp_path, out, whole_head):
    folder = shutil.copytree(DATA / "gptj", tmp_path / "run")
    config = {
        "n_embd": 64,
        "n_head": 4,
        "rotary_dim": whole_head,
        "layer_norm_epsilon": 1,
        "activation_function": "relu",
    }
    (folder / "metadata.pkl").write_bytes(pickle.dumps({"gptj_config": config}))
    streamconv.convert(folder, out)
    assert config_of(out)["rotary_dim"] == 16


def test_a_merge_is_rounded_once_to_the_bases_dtype(tmp_path, out):
    streamconv.convert(ADAPTER, tmp_path / "wide", base=BASE, dtype="fp32")
    assert streamconv.convert(ADAPTER, out, base=BASE).dtype == "bfloat16"
    rounded = {name: value.astype("bfloat16") for name, value in load_tensors(tmp_path / "wide").items()}
    assert_same_tensors(load_tensors(out), rounded)


@pytest.mark.parametrize(("source", "base"), [(ADAPTER, BASE), (DATA / "diff/diff", DATA / "diff/base")])
def test_the_base_may_be_a_hugging_face_folder_whose_config_then_counts(tmp_path, out, source, base):
    settings = {"num_attention_heads": 4, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    streamconv.convert(base, tmp_path / "hf", settings=settings)
    streamconv.convert(source, tmp_path / "wanted", base=base, settings=settings)
    streamconv.convert(source, out, base=tmp_path / "hf")
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "wanted"))
    assert config_of(out)["rope_theta"] == 5e5
    streamconv.verify(source, out, base=tmp_path / "hf")


def test_an_adapter_without_metadata_needs_its_alpha(cli, out):
    flags = [ADAPTER, out, "--base", BASE, "--no-metadata", "--dtype=fp32", "--set=head_dim=16"]
    flags += ["--set=rms_norm_eps=1e-5", "--set=rope_theta=5e5"]
    cli("convert", *flags).refused("--set lora_alpha=")
    assert cli("convert", *flags, "--set=lora_alpha=12").code == 0
    assert error_of(out, "lora_adapter") < 1e-4


def test_an_adapter_that_is_cut_short_or_for_another_base(cli, tmp_path, out):
    folder = shutil.copytree(ADAPTER, tmp_path / "run")
    factors = list(load(folder / "streaming_params").items())
    for kept in range(1, len(factors)):
        save(folder / "streaming_params", dict(factors[:kept]))
        cli("convert", folder, out, "--base", BASE).refused("is missing")
    cli("convert", ADAPTER, out, "--base", DATA / "lwm_axis0").refused("not an adapter of this base")
    cli("convert", DATA / "mistral_lora", out, "--base", BASE).refused("leave out --base")
