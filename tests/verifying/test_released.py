"""What earlier releases wrote still verifies, unless it is wrong."""

import shutil

import numpy as np
import pytest

import streamconv
from tests.support import DATA, contents, flax_logits
from tests.support.checkpoints import FLAGS, assert_same_tensors, flip_bit, load_tensors

OLD = DATA / "released/0.2.0"


@pytest.mark.parametrize(("fixture", "flags"), [("flax_fp16", FLAGS), ("tied", [])])
def test_a_folder_from_0_1_0_verifies_scores_and_is_overwritten(cli, out, fixture, flags):
    shutil.copytree(DATA / "released/0.1.0" / fixture, out)
    flax = flax_logits(fixture)
    assert cli("verify", DATA / fixture, out).code == 0
    logits = streamconv.score(out, ids=flax["ids"][0], keep_logits=True).logits
    assert np.abs(logits - flax["logits"][0]).max() < 1e-3
    if fixture == "tied":
        result = streamconv.verify(DATA / fixture, out, dtype="fp16", tokenizer=DATA / "sample")
        assert "the tokenizer's vocabulary" in result.compared[-1]
    (out / "model.safetensors").write_text("old")
    cli("verify", DATA / fixture, out).refused("model.safetensors")
    before = load_tensors(DATA / "released/0.1.0" / fixture)
    cli("convert", DATA / fixture, out, *flags).refused("--overwrite")
    assert cli("convert", DATA / fixture, out, *flags, "--dtype=fp16", "--overwrite").code == 0
    assert_same_tensors(load_tensors(out), before)


@pytest.mark.parametrize(
    ("fixture", "flags"),
    [
        ("tied", []),
        ("tied", ["--tokenizer", DATA / "sample/tokenizer.model", "--dtype=fp16"]),
        # Its BOS and EOS were defaults, and are none now.
        ("theta_conflict", []),
        ("theta_conflict", ["--set=rope_theta=10000"]),
        # It was merged in bfloat16, which was the default.
        ("lora_adapter", ["--base", DATA / "lora_adapter/base"]),
        ("lora_adapter", ["--base", DATA / "lora_adapter/base", "--dtype=keep"]),
    ],
)
def test_a_folder_from_0_2_0_verifies_although_defaults_have_changed(cli, out, fixture, flags):
    shutil.copytree(OLD / fixture, out)
    assert cli("verify", DATA / fixture, out, *flags).code == 0
    flip_bit(out, "model.layers.1.self_attn.q_proj.weight", (3, 2))
    cli("verify", DATA / fixture, out, *flags).refused("differs at [3, 2]")


def test_a_folder_that_0_2_0_wrote_with_a_stale_theta_fails(cli):
    cli("verify", DATA / "lwm_extended", OLD / "lwm_extended").refused("256 for max_position_embeddings")
    cli("verify", DATA / "lwm_extended", OLD / "lwm_extended", "--set=max_position_embeddings=256").refused(
        "10000.0 for rope_theta"
    )


def test_a_checkpoint_from_0_2_0_verifies_and_converts(cli, tmp_path, out):
    folder, checkpoint = DATA / "reverse_tied/hf", OLD / "reverse_tied.easylm"
    assert streamconv.verify(folder, checkpoint).unchecked_settings == []
    assert streamconv.convert(checkpoint, out).settings["rope_theta"].origin == "reverse_tied.easylm.json"
    for name in ("reverse_tied.easylm", "reverse_tied.easylm.json"):
        shutil.copy(OLD / name, tmp_path)
    assert streamconv.to_easylm(folder, tmp_path / "reverse_tied.easylm", dtype="fp16").already_done


@pytest.mark.parametrize(
    ("source", "written", "flags"),
    [
        ("tied", "tied", []),
        ("tied", "tied", ["--tokenizer", DATA / "sample/tokenizer.model"]),
        ("lora_adapter/checkpoint_40", "adapter", []),
        ("reverse_tied/hf", "reverse_tied.easylm", []),
        ("reverse_tied/hf", "from_folder", []),
        ("diff/diff", "diff", ["--base", DATA / "diff/base"]),
    ],
)
def test_what_0_3_0_wrote_verifies(cli, source, written, flags):
    outcome = cli("verify", DATA / source, DATA / "released/0.3.0" / written, *flags)
    assert outcome.code == 0, outcome.err


LAST = DATA / "released/0.4.0"


@pytest.mark.parametrize(
    ("command", "source", "written", "flags"),
    [
        (
            "convert",
            "tied",
            "tied",
            [
                "--tokenizer",
                DATA / "sample/tokenizer.model",
                "--set=max_position_embeddings=99",
                "--set=temperature=0.5",
            ],
        ),
        ("convert", "lora_adapter/checkpoint_40", "adapter", ["--adapter"]),
        ("to-easylm", "reverse_tied/hf", "reverse_tied.easylm", []),
    ],
)
def test_what_0_4_0_wrote_verifies_and_its_command_still_does_nothing(
    cli, out, command, source, written, flags
):
    before = contents(shutil.copytree(LAST, out))
    for arguments in (["verify"], ["verify", *flags], [command, *flags]):
        outcome = cli(arguments[0], DATA / source, out / written, *arguments[1:])
        assert outcome.code == 0, outcome.err
    assert {name: data for name, data in contents(out).items() if "proof" not in name} == before
