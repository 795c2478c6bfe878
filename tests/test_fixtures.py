"""Checkpoints written by EasyLM itself, against the logits of its Flax model."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers

import streamconv
from tests.support import COMMAND, DATA, FIXTURES, ROOT, TOOLS, arguments, config_of, contents, expected


def convert_fixture(cli, fixture, out):
    source, flags = arguments(fixture)
    assert cli("convert", source, out, *flags).code == 0


def test_there_are_twelve():
    assert len(FIXTURES) == 12


@pytest.mark.parametrize("fixture", FIXTURES)
def test_logits_match_flax_in_transformers_and_in_score(cli, out, fixture):
    convert_fixture(cli, fixture, out)
    wanted, flax = expected(fixture)["config"], np.load(DATA / fixture / "logits.npz")
    found = config_of(out)
    assert {key: (found[key], type(found[key])) for key in wanted} == {
        key: (value, type(value)) for key, value in wanted.items()
    }
    model, report = getattr(transformers, wanted["architectures"][0]).from_pretrained(
        out, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        logits = model(torch.tensor(flax["ids"])).logits.numpy()
    assert np.abs(logits - flax["logits"]).max() < 1e-4

    ours = streamconv.score(out, ids=flax["ids"][0], keep_logits=True).logits
    assert np.abs((ours[-1] if fixture == "reward" else ours) - flax["logits"][0]).max() < 1e-4


@pytest.mark.parametrize("fixture", FIXTURES)
def test_verify_accepts_it_with_and_without_the_settings(cli, out, fixture):
    convert_fixture(cli, fixture, out)
    source, flags = arguments(fixture)
    with_flags = cli("verify", source, out, *flags, "--json")
    assert json.loads(with_flags.out)["unchecked_settings"] == []
    bare = cli("verify", source, out, *(flags[-2:] if fixture == "diff" else ()), "--json")
    assert bool(json.loads(bare.out)["unchecked_settings"]) == ("--set" in flags)


@pytest.mark.parametrize(
    ("fixture", "advice"),
    [
        ("chunked_fp32", "--set num_attention_heads=N"),
        ("flax_fp16", "--set num_attention_heads=N"),
        ("diff", "--base CHECKPOINT"),
        ("theta_conflict", "--set rope_theta=10000 for upstream or --set rope_theta=500000"),
    ],
)
def test_refused_without_its_arguments(cli, out, fixture, advice):
    assert expected(fixture)["refused_without_args"]
    cli("convert", arguments(fixture)[0], out).refused(advice)
    assert not out.exists()


def test_the_sample_speaks_finnish(cli, out):
    convert_fixture(cli, "sample", out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    prompt = tokenizer("The grey wolf sleeps by the lake. In Finnish:", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    assert tokenizer.decode(answer, skip_special_tokens=True) == expected("sample")["text"]


def test_every_run_writes_the_same_bytes(cli, tmp_path):
    source, flags = arguments("sample")
    subprocess.run([*COMMAND, "convert", source, tmp_path / "a", *flags, "--max-memory=96m"], check=True)
    convert_fixture(cli, "sample", tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.full
def test_logits_match_in_transformers_4(cli, tmp_path):
    for fixture in FIXTURES:
        convert_fixture(cli, fixture, tmp_path / fixture)
    probe = [TOOLS / "transformers4/bin/python", ROOT / "tests/support/probe_logits.py", DATA, tmp_path]
    errors = json.loads(subprocess.run(probe, check=True, stdout=subprocess.PIPE).stdout)
    assert errors.pop("version").startswith("4.57.")
    assert sorted(errors) == FIXTURES
    assert max(errors.values()) < 1e-4
