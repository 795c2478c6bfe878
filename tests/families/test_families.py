"""Telling the families apart, what each leaves open without metadata, and LoRA."""

import pickle
import shutil

import numpy as np
import pytest

import streamconv
from streamconv.families.gemma import Gemma
from streamconv.families.gptj import GptJ
from streamconv.families.olmo import Olmo
from tests.support import DATA, config_of, fill, flax_logits
from tests.support.checkpoints import assert_same_tensors, load, load_tensors, save
from tests.support.hollow import hollow_checkpoint

ADAPTER, BASE = DATA / "lora_adapter/checkpoint_40", DATA / "lora_adapter/base"
# What each refusal asks for in turn, and the answers.
ASKED = {
    "gemma": [{"model_type": "gemma"}, {"num_attention_heads": 4, "rms_norm_eps": 1e-6}],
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
        (Gemma, "2b", "Gemma_2B", "num_key_value_heads", 1),
        (Gemma, "7b", "gemma-7b", "head_dim", 256),
        (Olmo, "7b", "17_7b", "clip_qkv", 8),
        (Olmo, "7b", "olmo_7b", "clip_qkv", None),
        (GptJ, "6b", "6b", "rotary_dim", 64),
    ],
)
def test_presets_under_their_trainers_names_and_ours(tmp_path, family, size, typed, key, value):
    found = streamconv.inspect(hollow_checkpoint(tmp_path / "model", size, family), preset=typed)
    assert (found.problem, found.family, found.settings[key].value) == (None, family.title, value)


def test_a_mistral_preset_names_the_family(tmp_path):
    found = streamconv.inspect(
        hollow_checkpoint(tmp_path / "model", "llama3_8b", vocab=32_000), preset="mistral_7b"
    )
    assert (found.family, found.settings["sliding_window"].value) == ("Mistral", None)


@pytest.mark.parametrize(
    ("fixture", "context"), [("mistral", 128), ("gqa", 4096)], ids=["its fork", "LLaMA's"]
)
def test_a_bases_window_comes_back_unless_the_run_went_past_it(tmp_path, fixture, context):
    for window, wanted in ((context, context), (context - 1, None)):
        base = fill(tmp_path / "base", {"config.json": {"model_type": "mistral", "sliding_window": window}})
        out = tmp_path / str(window)
        streamconv.convert(DATA / fixture, out, config=base)
        assert (config_of(out)["model_type"], config_of(out)["sliding_window"]) == ("mistral", wanted)
        assert error_of(out, fixture) < 1e-4
        streamconv.verify(DATA / fixture, out)


def test_an_olmo_eps_that_transformers_cannot_honour(cli, tmp_path, out):
    folder = shutil.copytree(DATA / "olmo", tmp_path / "run")
    config = {"num_attention_heads": 4, "rms_norm_eps": 1e-6}
    (folder / "metadata_40.pkl").write_bytes(pickle.dumps({"olmo_config": config}))
    cli("convert", folder, out).refused("rms_norm_eps is 1e-06", "--set rms_norm_eps=1e-05 to accept")
    assert cli("convert", folder, out, "--set=rms_norm_eps=1e-5").code == 0
    assert config_of(out)["clip_qkv"] is None
    assert cli("verify", folder, out).code == 0
    assert streamconv.to_easylm(folder, tmp_path / "stripped").settings["rms_norm_eps"].value == 1e-6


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


def test_a_merge_is_float32_unless_it_is_to_be_rounded_once(cli, tmp_path, out):
    cli("convert", ADAPTER, out).refused("--base. Its metadata names base.")
    assert streamconv.convert(ADAPTER, tmp_path / "wide", base=BASE, dtype="keep").dtype == "float32"
    assert error_of(tmp_path / "wide", "lora_adapter") < 1e-4
    streamconv.convert(ADAPTER, out, base=BASE, dtype="bf16")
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
    cli("convert", DATA / "mistral_lora", out, "--base", BASE).refused("was not trained from")
