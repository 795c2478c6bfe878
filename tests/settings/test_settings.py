"""Where each setting comes from, and when to stop and ask."""

import json
import os

import numpy as np
import pytest

import streamconv
from streamconv import Setting
from tests.support import CASES, DATA, config_of, fill, model_files
from tests.support.checkpoints import (
    FLAGS,
    SETTINGS,
    assert_same_tensors,
    load,
    load_tensors,
    random_params,
    save,
    save_metadata,
)
from tests.support.hollow import hollow_checkpoint


@pytest.fixture
def bare(tmp_path):
    return save(tmp_path / "bare" / "streaming_params", random_params())


@pytest.mark.parametrize(
    "assignment",
    [
        "hidden_size=17",
        "num_attention_heads=3",
        "num_attention_heads=16",
        "num_key_value_heads=9",
        "head_dim=3",
    ],
)
def test_a_setting_that_contradicts_the_shapes(cli, bare, out, assignment):
    cli("convert", bare, out, "--set", assignment).refused("does not fit", assignment.replace("=", " "))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("rope_thetta=1", "did you mean rope_theta"),
        ("torch_dtype=float16", "use --dtype"),
        ("rope_theta", "KEY=VALUE"),
        ("rope_theta=nan", "positive, finite"),
        ("rms_norm_eps=-1", "positive, finite"),
        ("num_attention_heads=true", "a number"),
        ("max_position_embeddings=2.5", "whole number"),
        ("hidden_act=gelu", "silu"),
        ("attention_bias=true", "false"),
        ('rope_scaling={"rope_type": "llama3", "factor": 8}', "low_freq_factor"),
    ],
)
def test_bad_settings_are_usage_errors(cli, bare, out, assignment, message):
    cli("convert", bare, out, "--set", assignment).refused(message, code=2)


def test_settings_as_people_type_them(cli, bare, out):
    typed = [
        "Num_Attention_Heads = 4",
        "RMS_NORM_EPS=1E-5",
        "rope_theta=5e5",
        "max_position_embeddings=4096.0",
        "rope_scaling=None",
    ]
    typed += ["tie_word_embeddings=FALSE", "eos_token_id=[2, 3]", "pad_token_id=-1"]
    assert cli("convert", bare, out, "--dtype=FP16", *(f"--set={item}" for item in typed)).code == 0
    text = (out / "config.json").read_text()
    assert '"max_position_embeddings": 4096,' in text
    assert '"rope_theta": 500000.0,' in text
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [2, 3]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_our_own_config_reads_back_however_it_was_saved(bare, tmp_path, encoding):
    streamconv.convert(bare, tmp_path / "a", settings={**SETTINGS, "rope_theta": 77})
    saved = tmp_path / "saved.json"
    saved.write_text((tmp_path / "a/config.json").read_text(), encoding=encoding, newline="\r\n")
    streamconv.convert(bare, tmp_path / "b", config=saved)
    # As in transformers, a config.json that stands alone also gives the generation config.
    generation = {"generation_config.json": b'{\n  "use_cache": true\n}\n'}
    assert model_files(tmp_path / "b") == model_files(tmp_path / "a") | generation


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rope_thetta": 5}', "did you mean rope_theta"),
        ('{"attention_bias": true}', "attention_bias"),
        ('{"partial_rotary_factor": 0.5}', "changes the computation"),
        ('{"rope_scaling": {"type": "novel", "factor": 4}}', "rope_scaling"),
        ('{"quantization_config": {"bits": 4}}', "quantized"),
        ('{"auto_map": {"AutoModelForCausalLM": "own.Model"}}', "auto_map"),
        ('{"rope_theta": 1, "rope_theta": 2}', "twice"),
        ('{"rope_theta": 1, "rope_parameters": {"rope_theta": 2}}', "disagree"),
        ("[1]", "JSON object"),
        ('{"a": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 2**22 + "{}", "over the limit"),
    ],
    ids=range(12),
)
def test_bad_config_files(cli, bare, tmp_path, out, text, message):
    (tmp_path / "c.json").write_text(text)
    cli("convert", bare, out, "--config", tmp_path / "c.json").refused("c.json", message)


def test_a_missing_head_is_tied_only_on_evidence(cli, bare, out):
    save(bare, {name: value for name, value in random_params().items() if "lm_head" not in name})
    save_metadata(bare.parent, **SETTINGS, base_model="debug", tie_word_embeddings=True)
    cli("convert", bare, out).refused("lm_head/kernel", "cut short", "--set tie_word_embeddings=true")
    assert cli("convert", bare, out, "--set", "tie_word_embeddings=true").code == 0
    assert config_of(out)["tie_word_embeddings"] is True


def test_a_head_in_a_model_said_to_be_tied(cli, bare, out):
    save_metadata(bare.parent, **SETTINGS, tie_word_embeddings=True)
    cli("convert", bare, out).refused("--set tie_word_embeddings=false")
    assert cli("convert", bare, out, "--set", "tie_word_embeddings=false").code == 0


def test_two_heads_need_a_choice(cli, bare, out):
    save(bare, random_params() | {"score/kernel": np.ones((16, 1), "f2")})
    cli("convert", bare, out, *FLAGS).refused("--set architectures=")
    settings = {**SETTINGS, "architectures": "LlamaForSequenceClassification"}
    assert streamconv.inspect(bare, settings=settings).skipped == {"lm_head/kernel": 1600}


def test_rope_layout_stands_in_for_metadata(tmp_path):
    settings = {**SETTINGS, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "rope_theta": 5e6}
    settings |= {"bos_token_id": 1, "eos_token_id": 2}
    streamconv.convert(DATA / "half_rope", tmp_path / "a")
    streamconv.convert(
        DATA / "half_rope", tmp_path / "b", no_metadata=True, rope_layout="half", settings=settings
    )
    assert model_files(tmp_path / "a") == model_files(tmp_path / "b")


def test_metadata_from_another_model(cli, run_folder, out):
    (run_folder / "metadata.pkl").write_bytes((DATA / "sample/metadata.pkl").read_bytes())
    cli("convert", run_folder, out).refused("another model", "hidden_size 80", "--no-metadata")
    assert cli("convert", run_folder, out, "--metadata", DATA / "gqa/metadata.pkl").code == 0


def test_a_milestone_falls_back_on_the_runs_metadata(run_folder):
    (run_folder / "streaming_params").rename(run_folder / "streaming_params_500")
    found = streamconv.inspect(run_folder)
    assert (found.step, found.settings["rms_norm_eps"]) == (500, Setting(1e-5, "metadata.pkl"))


def test_metadata_runs_no_code(bare, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_metadata(bare.parent, **SETTINGS, extra=Trap())
    assert streamconv.inspect(bare, ignore_key="extra").problem is None
    assert not (tmp_path / "ran").exists()


def test_set_overrides_and_a_base_model_fills_in(tmp_path):
    fill(tmp_path, {"c.json": {"max_position_embeddings": 9, "rope_theta": 3, "eos_token_id": 7}})
    found = streamconv.inspect(DATA / "gqa", config=tmp_path / "c.json", settings={"rope_theta": 4}).settings
    assert found["rope_theta"] == Setting(4.0, "--set")
    assert found["max_position_embeddings"] == Setting(4096, "metadata.pkl")
    assert (found["bos_token_id"], found["eos_token_id"]) == (
        Setting(None, "default"),
        Setting(7, "--config"),
    )


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ({"rms_norm_eps": 0.002}, "rms_norm_eps is 1e-05 (metadata.pkl) or 0.002 (--config)"),
        ({"head_dim": 12}, "num_attention_heads is 4 (metadata.pkl) or 2"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling is null (fixed in the trainer) or"),
        ({"model_type": "olmo"}, "model_type is llama (metadata.pkl) or olmo (--config)"),
    ],
)
def test_a_base_that_disagrees_with_the_run_stops_it(cli, tmp_path, out, config, told):
    cli("convert", DATA / "gqa", out, "--config", fill(tmp_path, {"config.json": config})).refused(
        told, "--set"
    )


def test_only_set_answers_the_theta_question(cli, tmp_path, out):
    base = fill(tmp_path, {"config.json": {"rope_theta": 500_000}})
    cli("convert", DATA / "theta_conflict", out, "--config", base).refused("for upstream")


def test_a_lora_rank_of_zero_settles_theta(bare):
    save_metadata(bare.parent, **SETTINGS | {"rope_theta": 5e5}, base_model="llama3_8b", lora_rank=0)
    assert streamconv.inspect(bare).settings["rope_theta"] == Setting(5e5, "metadata.pkl")


def test_every_origin_is_true():
    found = streamconv.inspect(DATA / "sample").settings
    from_metadata = {key for key, setting in found.items() if setting.origin == "metadata.pkl"}
    assert from_metadata == {
        "model_type",
        "num_attention_heads",
        "rms_norm_eps",
        "max_position_embeddings",
        "bos_token_id",
        "eos_token_id",
    }
    assert found["rope_theta"] == Setting(10_000, "fixed in the trainer")
    assert found["head_dim"] == Setting(20, "follows from num_attention_heads")


def test_the_head_count_alone_is_not_enough(cli, bare, out):
    outcome = cli("convert", bare, out, "--set=num_attention_heads=4")
    outcome.refused("Pass --set rms_norm_eps=VALUE --set rope_theta=VALUE.")


def test_a_preset_is_suggested_with_what_it_would_set_and_never_taken(tmp_path):
    problem = streamconv.inspect(hollow_checkpoint(tmp_path / "7b", "llama_7b")).problem
    for name, context, eps in (("llama_7b", 2048, 1e-6), ("llama2_7b", 4096, 1e-5)):
        settings = f"num_attention_heads 32, max_position_embeddings {context}, rms_norm_eps {eps}"
        assert f"--preset {name} would set {settings}, rope_theta 10000" in problem
    assert "--preset 3b would set" in streamconv.inspect(hollow_checkpoint(tmp_path / "3b", "3b")).problem


@pytest.mark.parametrize("unlike", [{"vocab": 32_016}, {"stack_axis": 0}], ids=["CodeLlama", "LWM"])
def test_no_preset_is_suggested_for_another_vocabulary_or_a_stacked_file(tmp_path, unlike):
    source = hollow_checkpoint(tmp_path / "model", "llama2_7b", **unlike)
    for problem in (streamconv.inspect(source).problem, streamconv.inspect(source, preset="13b").problem):
        assert "--set" in problem
        assert "7b" not in problem


def test_llama_3s_shapes_leave_its_scaling_open(tmp_path):
    source = hollow_checkpoint(tmp_path / "model", "llama3_8b")
    assert (
        "--set rope_scaling="
        in streamconv.inspect(source, settings=SETTINGS | {"num_attention_heads": 32}).problem
    )
    assert streamconv.inspect(source, preset="8b31").settings["rope_scaling"].value["factor"] == 8


def test_a_padded_llama_3_vocabulary_keeps_its_own_bos_and_eos(tmp_path):
    source = hollow_checkpoint(tmp_path / "model", "llama3_8b", vocab=128_264)
    save_metadata(tmp_path, bos_token_id=1, eos_token_id=2, rope_theta=5e5, use_scaled_rope=False)
    found = streamconv.inspect(source, preset="8b3").settings
    assert (found["bos_token_id"].value, found["eos_token_id"].value) == (128000, 128001)


def test_the_65b_preset_has_the_published_size(tmp_path):
    found = streamconv.inspect(hollow_checkpoint(tmp_path / "model", "65b"), preset="65b")
    assert (found.tensors, len(found.shards), round(found.output_bytes / 1e9, 1)) == (723, 81, 131.6)


@pytest.mark.parametrize(("name", "eps", "context"), [("llama1", 1e-6, 2048), ("llama2", 1e-5, 4096)])
def test_published_configs_as_they_are_with_a_few_more_tokens(tmp_path, name, eps, context):
    source = hollow_checkpoint(tmp_path / "model", "llama_7b", vocab=32_008)
    found = streamconv.inspect(source, config=CASES / f"published_configs/{name}.json")
    assert found.problem is None
    assert [
        found.settings[key].value for key in ("rms_norm_eps", "max_position_embeddings", "rope_theta")
    ] == [eps, context, 10_000]


def test_a_base_folder_with_another_head_gives_its_generation_config(tmp_path, out):
    base = {
        "architectures": ["LlamaForCausalLM"],
        "tie_word_embeddings": True,
        "vocab_size": 400,
        "unheard_of": 1,
        "attention_bias": None,
        "pad_token_id": 32_000,
    }
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [2, 9]}
    fill(tmp_path, {"base/config.json": base, "base/generation_config.json": generation})
    streamconv.convert(DATA / "reward", out, config=tmp_path / "base")
    assert config_of(out)["architectures"] == ["LlamaForSequenceClassification"]
    assert config_of(out, "generation_config.json") == generation | {"bos_token_id": 1}
    streamconv.verify(DATA / "reward", out)
    streamconv.verify(DATA / "reward", out, config=tmp_path / "base")


@pytest.mark.parametrize(
    "wrong", [["--set=num_attention_heads=2"], ["--set=num_attention_heads=8"], ["--rope-layout=half"]]
)
def test_trained_weights_contradict_wrong_settings(cli, out, wrong):
    cli("convert", DATA / "sample", out, *wrong).refused(
        "--set num_attention_heads=4 --rope-layout interleaved", "--no-weight-check"
    )
    assert cli("convert", DATA / "sample", out, *wrong, "--no-weight-check").code == 0
    assert cli("verify", DATA / "sample", out).code == 0


@pytest.fixture
def half_layout_sample(tmp_path):
    params = load(DATA / "sample/streaming_params")
    for name in filter(lambda name: "/wq/" in name or "/wk/" in name, params):
        params[name] = params[name].reshape(80, 4, 10, 2).swapaxes(2, 3).reshape(80, 80)
    return save(tmp_path / "half", params)


def test_trained_weights_suggest_the_head_count(cli, out):
    cli("convert", DATA / "sample", out, "--no-metadata").refused(
        "every 20 outputs, which fits --set num_attention_heads=4 --rope-layout interleaved"
    )


def test_a_head_count_that_fits_only_the_half_layout_is_asked_about(cli, half_layout_sample, tmp_path, out):
    cli("convert", half_layout_sample, out, *FLAGS).refused(
        "Pass --set num_attention_heads=4 --rope-layout half",
        "or --set num_attention_heads=8 --rope-layout interleaved",
    )
    streamconv.convert(half_layout_sample, out, settings=SETTINGS, rope_layout="half")
    streamconv.convert(DATA / "sample", tmp_path / "wanted")
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "wanted"))
    assert "rope_layout" in streamconv.verify(half_layout_sample, out).unchecked_settings


def test_a_model_that_is_given_half_its_heads_is_not_taken_for_the_half_layout(cli, out):
    cli("convert", DATA / "sample", out, "--no-metadata", *FLAGS[1:], "--set=num_attention_heads=2").refused(
        "--set num_attention_heads=2 --rope-layout half",
        "--set num_attention_heads=4 --rope-layout interleaved",
    )


@pytest.mark.parametrize("seed", range(25))
def test_heads_that_differ_only_in_scale_show_no_period(tmp_path, seed):
    rng = np.random.default_rng(seed)
    heads, layers = int(rng.choice([2, 4, 8])), int(rng.choice([1, 2, 9]))
    params = random_params(seed, hidden=64, heads=heads, kv=heads, head_dim=16, layers=layers, dtype="f4")
    for name in filter(lambda name: "/wq/" in name, params):
        params[name] *= np.repeat(rng.lognormal(0, 0.5, heads), 16).astype("f4")
    assert streamconv.inspect(save(tmp_path / "model", params)).rotary_period is None
