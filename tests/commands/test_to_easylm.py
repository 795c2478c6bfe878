"""The way back, against the files that EasyLM's own script wrote."""

import itertools
import json
import os
import shutil
import zipfile

import numpy as np
import pytest

import streamconv
from streamconv import StorageError
from streamconv.engine import plan
from streamconv.formats import checkpoint_layout
from tests.output.test_crashes import Faults
from tests.support import DATA, contents, edit, expected
from tests.support.checkpoints import (
    flip_bit,
    load,
    load_tensors,
    naive_conversion,
    random_params,
    save_folder,
)

GQA, TIED = DATA / "reverse_gqa", DATA / "reverse_tied"
WANTED = (GQA / "model.easylm").read_bytes()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GQA / "hf", tmp_path / "hf")


@pytest.mark.parametrize(
    ("source", "fixture"), [(GQA / "hf", GQA), (TIED / "hf", TIED), (DATA / "pytorch/reverse_tied", TIED)]
)
def test_it_equals_upstreams_output_and_gives_its_flags(cli, out, source, fixture):
    outcome = cli("to-easylm", source, out)
    assert out.read_bytes() == (fixture / "model.easylm").read_bytes()
    printed = outcome.out + cli("to-easylm", source, out, "--trainer=tulu").out
    commands = [" ".join(line.split()) for line in printed.replace("\\\n", "").splitlines()]
    start = f"python -m EasyLM.models.llama.llama_train --load_checkpoint=params::{out}"
    assert " ".join([start, *expected(fixture.name)["trainer_flags"]]) in commands
    assert (
        f"{start} --load_llama_config=json::{out}.json --num_epochs=1 --tokenizer_pad_token_id=0" in commands
    )
    assert "EasyLM 2023 would run this model wrongly: it has no grouped-query attention" in outcome.out
    assert cli("verify", fixture / "model.easylm", source).code == 0
    assert streamconv.score(source, ids=[1, 2, 3]).loss == pytest.approx(
        streamconv.score(fixture / "hf", ids=[1, 2, 3]).loss
    )


def test_a_tied_model_may_stay_tied(cli, out):
    result = streamconv.to_easylm(TIED / "hf", out, settings={"tie_word_embeddings": True})
    assert "lm_head/kernel" not in load(out)
    assert [trainer.name for trainer in result.trainers if not trainer.problem] == ["Tulu"]
    cli("to-easylm", GQA / "hf", f"{out}2", "--set=tie_word_embeddings=true").refused(
        "differs from them and would be lost"
    )


def test_only_tulu_runs_a_llama_31(folder, out):
    scaling = expected("tulu_scaled_rope")["config"]["rope_scaling"]
    edit(folder / "config.json", rope_theta=5e5, rope_scaling=scaling, max_position_embeddings=131072)
    problems = {trainer.name: trainer.problem for trainer in streamconv.to_easylm(folder, out).trainers}
    assert "always trains with rope_theta 10000, not 500000" in problems["EasyLM 2024"]
    assert problems["Tulu"] is None
    config = json.loads(out.with_suffix(".json").read_text())
    wanted = {
        "max_sequence_length": 131072,
        "rope_theta": 5e5,
        "theta": 5e5,
        "use_scaled_rope": True,
        "scan_layers": False,
    }
    assert wanted.items() <= config.items()
    edit(folder / "config.json", rope_scaling=scaling | {"factor": 32})
    assert all(trainer.problem for trainer in streamconv.inspect(folder).trainers)


def test_a_window_cuts_the_context(folder, out):
    edit(folder / "config.json", model_type="mistral", architectures=None, sliding_window=32)
    assert "sliding window" in streamconv.to_easylm(folder, out).notes[0]
    assert json.loads(out.with_suffix(".json").read_text())["max_sequence_length"] == 32


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(64, "f4")}, {}, "No LLaMA trainer has such biases"),
        ({"model.layers.0.extra.weight": np.ones(3, "f4")}, {}, "no place for: model.layers.0.extra.weight"),
        ({"lm_head.weight": np.ones((256, 64), "i1")}, {}, "quantized"),
        ({"lm_head.weight": None}, {}, "is missing lm_head.weight"),
        ({}, {"quantization_config": {"bits": 4}}, "quantized"),
        ({}, {"model_type": "qwen2"}, "seems to be qwen2"),
        ({}, {"num_attention_heads": 3}, "does not fit"),
        ({}, {"tie_word_embeddings": True}, "would be lost"),
        (naive_conversion(random_params(vocab=256, hidden=64, head_dim=8), 8), {}, "head size is 8"),
    ],
)
def test_what_no_trainer_could_load_or_run(cli, tmp_path, out, tensors, config, message):
    tensors = {
        name: value for name, value in (load_tensors(GQA / "hf") | tensors).items() if value is not None
    }
    cli("to-easylm", save_folder(tmp_path / "hf", tensors, **config), out).refused(message)
    assert os.listdir(tmp_path) == ["hf"]


def test_a_record_past_the_trainers_limit(cli, out, monkeypatch):
    monkeypatch.setattr(checkpoint_layout, "MAX_RECORD_BYTES", 40_000)
    cli("to-easylm", GQA / "hf", out, "--dtype=fp32").refused("wte/embedding", "over 2 GiB", "--dtype bf16")


def test_bad_pytorch_files(cli, tmp_path, out):
    folder = shutil.copytree(DATA / "pytorch/reverse_tied", tmp_path / "hf")
    shard = folder / "pytorch_model-00002-of-00002.bin"
    os.truncate(shard, 9000)
    cli("to-easylm", folder, out).refused(shard.name, "cut short")
    with zipfile.ZipFile(shard, "w") as archive:
        archive.writestr("x/data.pkl", b"(dS'w'\ncos\nmkdir\n(S'%b'\ntRs." % bytes(tmp_path / "ran"))
    cli("to-easylm", folder, out).refused("w is not a plain tensor")
    shard.unlink()
    cli("to-easylm", folder, out).refused(f"is missing {shard.name}")
    assert os.listdir(tmp_path) == ["hf"]


def test_an_existing_output(cli, folder, out):
    streamconv.to_easylm(folder, out)
    assert "already holds this model" in cli("to-easylm", folder, out).out
    cli("to-easylm", folder, out, "--dtype=fp16").refused("--overwrite")
    assert cli("to-easylm", folder, out, "--dtype=fp16", "--overwrite").code == 0
    for name in ("model.safetensors", "config"):
        cli("to-easylm", folder, folder / name, "--overwrite").refused("destroy the input")
    cli("to-easylm", folder, folder, "--overwrite").refused("is a folder")
    assert contents(folder) == contents(GQA / "hf")


def test_it_is_whole_or_absent_and_resumes_when_calls_fail_in_turn(tmp_path, monkeypatch):
    assert len(fail_import_in_turn(tmp_path, monkeypatch, fatal=True, step=9)) >= 3


def fail_import_in_turn(tmp_path, monkeypatch, fatal, step):
    """Returns each amount that was resumed."""
    monkeypatch.setattr(plan, "LEAST_PART_BYTES", 60_000)
    resumed = set()
    for nth in itertools.count(1, step):
        path = tmp_path / str(nth) / "model"
        with pytest.MonkeyPatch.context() as patch:
            faults = Faults(patch, nth, fatal)
            try:
                streamconv.to_easylm(GQA / "hf", path)
            except StorageError:
                assert not path.exists() or path.read_bytes() == WANTED
        resumed.add(streamconv.to_easylm(GQA / "hf", path).resumed_bytes)
        assert (path.read_bytes(), sorted(os.listdir(path.parent))) == (WANTED, ["model", "model.json"])
        if faults.calls < nth:
            break
    return resumed


@pytest.mark.parametrize(
    ("stored", "dtype"), [("fp32", "bf16"), ("fp16", "bf16"), ("bf16", "fp16"), ("bf16", "fp32")]
)
def test_verify_takes_a_checkpoint_whichever_way_it_was_cast(cli, tmp_path, out, stored, dtype):
    streamconv.convert(
        DATA / "chunked_fp32", tmp_path / "hf", config=DATA / "released/0.1.0/flax_fp16", dtype=stored
    )
    streamconv.to_easylm(tmp_path / "hf", out, dtype=dtype)
    assert cli("verify", tmp_path / "hf", out).code == 0
    content = bytearray(out.read_bytes())
    content[-1] ^= 0x80
    out.write_bytes(content)
    cli("verify", tmp_path / "hf", out).refused("lm_head.weight differs at [447, 23]")


def test_the_half_layout_for_tulu(cli, out):
    streamconv.convert(DATA / "tulu_half_rope", out)
    result = streamconv.to_easylm(out, f"{out}.easylm", settings={"rope_layout": "half"})
    ours, theirs = load(out.with_suffix(".easylm")), load(DATA / "tulu_half_rope/streaming_params_40")
    assert {name: value.tobytes() for name, value in ours.items()} == {
        name: value.tobytes() for name, value in theirs.items()
    }
    assert cli("verify", result.output, out).code == 0
    flip_bit(out, "model.norm.weight", (3,))
    cli("verify", result.output, out).refused("differs at [3]")


def test_inspect_describes_a_folder(cli):
    found = json.loads(cli("inspect", DATA / "pytorch/reverse_tied", "--json").out)
    assert (found["layout"], found["family"], found["output_bytes"]) == (
        "pytorch",
        "LLaMA",
        (TIED / "model.easylm").stat().st_size,
    )
    assert found["skipped"] == {"buffers that every model works out": 32}


@pytest.mark.parametrize(
    "flags",
    [
        [
            "--hf_model",
            GQA / "hf",
            "--streaming",
            "--float_dtype=bf16",
            *expected("reverse_gqa")["trainer_flags"],
        ],
        ["--checkpoint_dir", GQA / "hf", "--streaming=True", "--use_safetensors", "--model_size="],
    ],
)
def test_the_drop_in(drop_in_back, out, flags):
    out.write_text("old")
    assert drop_in_back("--output_file", out, *flags).code == 0
    assert out.read_bytes() == WANTED


def test_the_drop_in_refuses_other_sizes_and_can_write_the_plain_layout(drop_in_back, out):
    flags = ["--hf_model", GQA / "hf", "--output_file", out]
    drop_in_back(*flags, "--llama.num_attention_heads=8").refused("num_attention_heads 8", "hf has 4")
    drop_in_back(*flags, "--model_size=8b3").refused("8b3 gives hidden_size 4096")
    assert "flax_params::" in drop_in_back(*flags, "--nostreaming").out
    found = streamconv.inspect(out, config=f"{out}.json")
    assert (found.layout, list(found.dtypes), found.problem) == ("flax", ["float32"], None)
    streamconv.verify(out, GQA / "hf")
