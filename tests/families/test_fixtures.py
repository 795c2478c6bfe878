"""Checkpoints written by EasyLM and its forks, against the logits of their Flax models."""

import json
import subprocess

import numpy as np
import pytest

import streamconv
from streamconv.basics.memory import Budget
from tests.support import COMMAND, FIXTURES, arguments, config_of, contents, expected, flax_logits
from tests.support.checkpoints import assert_same_tensors, load_tensors


def convert_fixture(cli, fixture, out):
    source, flags = arguments(fixture)
    assert cli("convert", source, out, *flags).code == 0


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_config_and_the_logits_are_those_of_flax(cli, out, fixture):
    convert_fixture(cli, fixture, out)
    wanted, found, flax = expected(fixture)["config"], config_of(out), flax_logits(fixture)
    assert {key: (found[key], type(found[key])) for key in wanted} == {
        key: (value, type(value)) for key, value in wanted.items()
    }
    ours = streamconv.score(out, ids=flax["ids"][0], keep_logits=True).logits
    assert np.abs((ours[-1] if flax["logits"].ndim == 2 else ours) - flax["logits"][0]).max() < 1e-4


@pytest.mark.parametrize("fixture", ["gqa", "gemma", "olmo", "gptj", "mistral", "reward"])
def test_a_text_taken_in_blocks_has_the_logits_of_flax(cli, out, fixture, monkeypatch):
    convert_fixture(cli, fixture, out)
    flax, progress = flax_logits(fixture), []
    # Flax's text, and then enough more for many blocks and for several runs of keys.
    text = flax["ids"][0].tolist()
    options = {"ids": (text * 600)[:600], "settings": {"max_position_embeddings": 600}, "keep_logits": True}
    whole = streamconv.score(out, **options)
    monkeypatch.setattr(Budget, "spare", lambda _, least: least)
    ours = streamconv.score(out, **options, on_progress=lambda *told: progress.append(told))
    logits = ours.logits[len(text) - 1] if flax["logits"].ndim == 2 else ours.logits[: len(text)]
    assert np.abs(logits - flax["logits"][0]).max() < 1e-4
    assert np.abs(ours.logits - whole.logits).max() < 1e-3
    assert (ours.loss, ours.reward) == pytest.approx((whole.loss, whole.reward), abs=1e-4)
    assert len(progress) > 300
    (before, _), (done, total) = progress[-2:]
    assert before < done == total


@pytest.mark.parametrize("fixture", FIXTURES)
def test_verify_accepts_it_with_and_without_the_settings(cli, out, fixture):
    convert_fixture(cli, fixture, out)
    source, flags = arguments(fixture)
    assert json.loads(cli("verify", source, out, *flags, "--json").out)["unchecked_settings"] == []
    base = flags[flags.index("--base") :][:2] if "--base" in flags else ()
    unchecked = json.loads(cli("verify", source, out, *base, "--json").out)["unchecked_settings"]
    assert ("rope_theta" in unchecked) == ("--set" in flags or "--config" in flags)


ADVICE = {
    "chunked_fp32": "--set num_attention_heads=N --set rms_norm_eps=VALUE --set rope_theta=VALUE",
    "flax_fp16": "--set num_attention_heads=N",
    "diff": "--base MODEL",
    "lora_adapter": "is a LoRA adapter. Give the model that it was trained on with --base",
    "lwm_vision": "--text-only",
    "theta_conflict": "--set rope_theta=10000 for upstream or --set rope_theta=500000",
    "tulu_ppo_value_other": "describes only PPO's policy",
}


@pytest.mark.parametrize("fixture", [name for name in FIXTURES if expected(name).get("refused_without_args")])
def test_refused_without_its_arguments(cli, out, fixture):
    cli("convert", arguments(fixture)[0], out).refused(ADVICE[fixture])
    assert not out.exists()


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_round_trip_is_bit_for_bit(cli, tmp_path, out, fixture):
    convert_fixture(cli, fixture, out)
    tied = {"tie_word_embeddings": config_of(out)["tie_word_embeddings"]}
    back = streamconv.to_easylm(out, tmp_path / "model.easylm", settings=tied)
    streamconv.verify(out, back.output)
    streamconv.convert(back.output, tmp_path / "again", base=out)
    assert_same_tensors(load_tensors(tmp_path / "again"), load_tensors(out))
    assert config_of(tmp_path / "again") == config_of(out)


def test_every_run_writes_the_same_bytes(cli, tmp_path):
    source, flags = arguments("sample")
    subprocess.run([*COMMAND, "convert", source, tmp_path / "a", *flags, "--max-memory=96m"], check=True)
    convert_fixture(cli, "sample", tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
