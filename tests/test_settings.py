"""Where each setting comes from, and when to stop and ask."""

import json
import os
import pickle

import numpy as np
import pytest
import torch
import transformers
from ml_collections import ConfigDict

import streamconv
from streamconv import InputError, Setting
from streamconv.formats.pickle_data import read_pickle
from streamconv.llama.claims import Claim
from streamconv.llama.metadata import interpret_metadata
from streamconv.llama.presets import PRESETS
from streamconv.llama.resolve import Evidence, resolve_settings
from tests.support import DATA, config_of, contents
from tests.support.checkpoints import HEADS, random_params, save, save_metadata
from tests.support.shapes import preset_plan, preset_weights


@pytest.fixture
def bare(tmp_path):
    return save(tmp_path / "bare" / "streaming_params", random_params())


def resolve(name, vocab=None, preset=None, metadata=None, **user):
    metadata = metadata and interpret_metadata({"llama_config": metadata}, "metadata.pkl")
    evidence = Evidence([Claim("--set", user)], preset=preset, metadata=metadata)
    return resolve_settings(preset_weights(name, vocab), evidence)


def test_set_beats_config_which_beats_metadata(tmp_path):
    (tmp_path / "c.json").write_text('{"rms_norm_eps": 0.002, "rope_theta": 3}')
    found = streamconv.inspect(DATA / "gqa", config=tmp_path / "c.json", settings={"rope_theta": 4}).settings
    assert found["rope_theta"] == Setting(4.0, "--set")
    assert found["rms_norm_eps"] == Setting(0.002, "--config")
    assert found["max_position_embeddings"] == Setting(4096, "metadata.pkl")
    assert found["bos_token_id"] == Setting(1, "default")


def test_metadata_beats_a_named_preset_which_fills_the_rest():
    found = resolve("llama_7b", preset="llama2_7b", metadata={"rms_norm_eps": 0.5})
    assert found["rms_norm_eps"] == Setting(0.5, "metadata.pkl")
    assert found["max_position_embeddings"] == Setting(4096, "--preset llama2_7b")


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_fits_its_own_shapes_at_any_vocabulary(name):
    found = resolve(name, vocab=130_001, preset=name)
    assert {key: found[key].value for key in PRESETS[name]} == PRESETS[name] | {"vocab_size": 130_001}


def test_the_65b_plan_has_the_published_size():
    plan = preset_plan("65b")
    assert (len(plan.tensors), len(plan.shards), round(plan.size / 1e9, 1)) == (723, 81, 131.6)


def test_a_preset_that_alone_matches_is_used():
    found = resolve("3b")
    assert found["head_dim"] == Setting(100, "matching preset 3b")


def test_matching_presets_that_disagree_are_listed_until_settled():
    with pytest.raises(InputError, match=r"llama_7b has .*1e-06; llama2_7b has .*1e-05"):
        resolve("llama_7b")
    with pytest.raises(InputError, match=r"llama_7b has max_position_embeddings 2048; llama2_7b has"):
        resolve("llama_7b", rms_norm_eps=1e-5)
    assert (
        resolve("llama_7b", rms_norm_eps=1e-5, max_position_embeddings=99)["num_attention_heads"].value == 32
    )
    with pytest.raises(InputError, match="llama31_8b"):
        resolve("llama3_8b", max_position_embeddings=8192)


def test_a_preset_that_does_not_fit_names_those_that_do():
    with pytest.raises(InputError, match=r"13b does not fit.*would fit: 7b, llama_7b, llama2_7b"):
        resolve("7b", preset="13b")


def test_llama_3_has_its_own_bos_and_eos():
    found = resolve("llama3_8b", preset="llama3_8b", metadata={"bos_token_id": 0, "eos_token_id": 1})
    assert (found["bos_token_id"].value, found["eos_token_id"].value) == (128000, 128001)


def test_gemmas_vocabulary_is_refused_unless_the_user_insists():
    with pytest.raises(InputError, match=r"Gemma.*--set model_type=llama"):
        resolve("7b", vocab=256_000, preset="7b")
    assert resolve("7b", vocab=256_000, preset="7b", model_type="llama")["vocab_size"].value == 256_000


def test_defaults_are_reported_as_such(cli, bare, out):
    lines = cli("convert", bare, out, "--set", "num_attention_heads=4").err.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines}
    assert rows["rope_theta"] == ["10000.0", "default"]
    assert rows["rms_norm_eps"] == ["1e-06", "default"]
    assert rows["max_position_embeddings"] == ["2048", "default"]
    assert rows["num_key_value_heads"] == ["2", "--set"]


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
        "rope_theta=5e5",
        "max_position_embeddings=4096.0",
        "rope_scaling=None",
    ]
    typed += ["tie_word_embeddings=FALSE", "eos_token_id=[2, 3]", "pad_token_id=-1"]
    assert cli("convert", bare, out, "--dtype=FP16", *(f"--set={item}" for item in typed)).code == 0
    text = (out / "config.json").read_text()
    assert '"max_position_embeddings": 4096,' in text
    assert '"rope_theta": 500000.0,' in text
    assert json.loads((out / "generation_config.json").read_text()) == {
        "bos_token_id": 1,
        "eos_token_id": [2, 3],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_our_own_config_reads_back_however_it_was_saved(bare, tmp_path, encoding):
    streamconv.convert(bare, tmp_path / "a", settings={**HEADS, "rope_theta": 77})
    saved = tmp_path / "saved.json"
    saved.write_text((tmp_path / "a/config.json").read_text(), encoding=encoding, newline="\r\n")
    streamconv.convert(bare, tmp_path / "b", config=saved)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_sequence_length": 5}', "unknown setting 'max_sequence_length'"),
        ('{"rope_theta": 1, "rope_theta": 2}', "twice"),
        ('{"rope_theta": 1, "rope_parameters": {"rope_theta": 2}}', "disagree"),
        ('{"model_type": "gemma"}', "llama"),
        ("[1]", "JSON object"),
        ('{"a": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 2**20 + "{}", "over the limit"),
    ],
    ids=range(8),
)
def test_bad_config_files(cli, bare, tmp_path, out, text, message):
    (tmp_path / "c.json").write_text(text)
    cli("convert", bare, out, "--config", tmp_path / "c.json").refused("c.json", message)


@pytest.mark.parametrize("through", ["metadata", "config"])
def test_llama_31_rope_scaling_reaches_transformers_and_score(bare, tmp_path, out, through):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
    params = random_params(head_dim=32, dtype="f4")
    save(bare, {name: value * 8 if value.ndim == 2 else value for name, value in params.items()})
    if through == "metadata":
        save_metadata(bare.parent, num_attention_heads=4, use_scaled_rope=True, rope_theta=500000)
        streamconv.convert(bare, out)
    else:
        sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        sizes |= {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 131072}
        transformers.LlamaConfig(**sizes, **HEADS, rope_parameters=rope).save_pretrained(tmp_path)
        streamconv.convert(bare, out, config=tmp_path / "config.json")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert (model.config.rope_parameters, model.config.max_position_embeddings) == (rope, 131072)
    ids = np.random.default_rng(0).integers(50, size=200)
    wanted = model(torch.tensor(ids[None])).logits[0].detach().numpy()
    assert np.abs(streamconv.score(out, ids=ids, keep_logits=True).logits - wanted).max() < 1e-3
    unscaled = streamconv.score(out, ids=ids, keep_logits=True, settings={"rope_scaling": None})
    assert np.abs(unscaled.logits - wanted).max() > 0.02


def test_a_missing_head_is_tied_only_on_evidence(cli, bare, out):
    save(bare, {name: value for name, value in random_params().items() if "lm_head" not in name})
    save_metadata(bare.parent, **HEADS, base_model="debug", tie_word_embeddings=True)
    cli("convert", bare, out).refused("lm_head/kernel", "cut short", "--set tie_word_embeddings=true")
    assert cli("convert", bare, out, "--set", "tie_word_embeddings=true").code == 0
    assert config_of(out)["tie_word_embeddings"] is True


def test_a_head_in_a_model_said_to_be_tied(cli, bare, out):
    save_metadata(bare.parent, **HEADS, tie_word_embeddings=True)
    cli("convert", bare, out).refused("--set tie_word_embeddings=false")
    assert cli("convert", bare, out, "--set", "tie_word_embeddings=false").code == 0


def test_two_heads_need_a_choice(cli, bare, out):
    save(bare, random_params() | {"score/kernel": np.ones((16, 1), "f2")})
    cli("convert", bare, out, "--set=head_dim=4").refused("--set architectures=")
    settings = {**HEADS, "architectures": "LlamaForSequenceClassification"}
    assert streamconv.inspect(bare, settings=settings).skipped == {"lm_head/kernel": 1600}


def test_rope_layout_stands_in_for_metadata(tmp_path):
    settings = {**HEADS, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "rope_theta": 5e6}
    streamconv.convert(DATA / "half_rope", tmp_path / "a")
    streamconv.convert(
        DATA / "half_rope", tmp_path / "b", no_metadata=True, rope_layout="half", settings=settings
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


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

    save_metadata(bare.parent, **HEADS, extra=Trap())
    assert streamconv.inspect(bare).problem is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_reads_as_pickle_reads_it(protocol):
    shared = {"n": [1, -70000, 2**40, 1e-6, None, True, False, "ä"]}
    document = {"a": shared, "b": shared, "c": {}, "config": ConfigDict({"x": 3})}
    assert read_pickle(pickle.dumps(document, protocol)) == document | {"config": {"x": 3}}
