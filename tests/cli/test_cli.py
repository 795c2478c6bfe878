"""The two commands as a user meets them."""

import hashlib
import json
import os
import pty
import re
import shutil
import stat
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import streamconv
from streamconv.basics.sizes import parse_size
from streamconv.cli import progress_bar
from streamconv.cli.arguments import build_parser
from streamconv.storage.local_file import LocalFile
from tests.support import COMMAND, DATA, ROOT, config_of, contents
from tests.support.checkpoints import EPS_AND_THETA, FLAGS, load_tensors, random_params, save

SAMPLE = DATA / "sample"


def test_the_folder_and_the_json_result(cli, out):
    outcome = cli("convert", SAMPLE, out, "--json", "--quiet")
    result = json.loads(outcome.out)
    assert (outcome.code, outcome.err) == (0, "")
    shards = [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]
    assert result["files"] == [
        "config.json",
        "generation_config.json",
        *shards,
        "model.safetensors.index.json",
        "streamconv.json",
    ]
    assert sorted(os.listdir(out)) == result["files"]
    assert result["output_bytes"] == sum(map(len, contents(out).values()))
    assert result["settings"]["num_attention_heads"] == {"value": 4, "origin": "metadata.pkl"}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_parameters": 304_560, "total_size": 609_120}
    assert index["weight_map"]["model.layers.2.mlp.up_proj.weight"] == shards[2]
    assert index["weight_map"]["lm_head.weight"] == shards[3]


def test_permissions_follow_the_umask(out):
    subprocess.run([*COMMAND, "convert", SAMPLE, out, "--quiet"], check=True, umask=0o027)
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o640}
    assert stat.S_IMODE(out.stat().st_mode) == 0o750


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["convert", SAMPLE],
        ["convert", SAMPLE, ""],
        ["convert", SAMPLE, "https://127.0.0.1/out"],
        ["convert", "ftp://127.0.0.1/x", "out"],
        ["inspect", SAMPLE, "--dtype", "int8"],
        ["inspect", SAMPLE, "--preset", "9b"],
        ["inspect", SAMPLE, "--max-memory", "lots"],
        ["inspect", SAMPLE, "--rope-layout", "odd"],
        ["inspect", SAMPLE, "--chat-template", "file"],
        ["score", SAMPLE, "--ids", "1", "x"],
        ["score", SAMPLE, "--ids", "1", "--text", "x"],
    ],
)
def test_bad_usage_exits_with_2(cli, args):
    cli(*args).refused(code=2)


def test_an_unknown_keyword_is_not_ignored(out):
    with pytest.raises(streamconv.UsageError, match="unknown option dtpye"):
        streamconv.convert(SAMPLE, out, dtpye="fp16")


@pytest.mark.parametrize(
    "typed", ["256m", "256M", "256MiB", "256mb", " 256 MB ", "0.25g", ".25GiB", 268435456]
)
def test_sizes_as_people_type_them(typed):
    assert parse_size(typed) == 256 * 2**20


def test_too_little_disk_is_reported_first(cli, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(2**30, 2**19))
    cli("convert", SAMPLE, out).refused("not enough disk", "512.0 KiB free", "KiB is needed")
    assert not out.exists()


def test_a_terminal_gets_a_bar(out):
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, "convert", SAMPLE, out], stderr=theirs, check=True)
    shown = os.read(ours, 100_000).decode()
    assert re.search(r"\r\[#+\] 100%  594.8 KiB of 594.8 KiB  [\d.]+ .iB/s  0:00 left", shown)


def test_a_log_gets_a_line_now_and_then(capsys, monkeypatch):
    seconds = iter(range(100))
    monkeypatch.setattr(progress_bar, "monotonic", lambda: next(seconds))
    with progress_bar.ProgressBar() as bar:
        for done in range(60, 101):  # A resumed run.
            bar(done * 2**20, 100 * 2**20)
    assert capsys.readouterr().err.splitlines() == [
        " 75%  75.0 MiB of 100.0 MiB  1.0 MiB/s  0:25 left",
        " 90%  90.0 MiB of 100.0 MiB  1.0 MiB/s  0:10 left",
        "100%  100.0 MiB of 100.0 MiB  1.0 MiB/s  0:00 left",
    ]


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([*COMMAND, "inspect", SAMPLE], stdout=writer, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (1, b"")


def test_without_linux_only_calls(tmp_path, monkeypatch):
    streamconv.convert(SAMPLE, tmp_path / "linux")
    for name in ("O_DIRECT", "posix_fadvise", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    streamconv.convert(SAMPLE, tmp_path / "mac")
    streamconv.verify(SAMPLE, tmp_path / "mac")
    assert contents(tmp_path / "mac") == contents(tmp_path / "linux")


def test_short_reads_and_writes_are_continued(tmp_path, monkeypatch):
    source = save(tmp_path / "model", random_params(hidden=64, ffn=5000, layers=1))
    streamconv.convert(source, tmp_path / "whole", settings={"head_dim": 4, **EPS_AND_THETA})
    read, write = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at, *_: read(file, [buffers[0][:999]], at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, data[:999], at))
    streamconv.convert(source, tmp_path / "short", settings={"head_dim": 4, **EPS_AND_THETA})
    assert contents(tmp_path / "short") == contents(tmp_path / "whole")


def test_inspect_describes_a_train_state_from_its_headers(cli, monkeypatch):
    read, sizes = LocalFile.read_span, []
    monkeypatch.setattr(LocalFile, "read_span", lambda *args: sizes.append(args[2]) or read(*args))
    found = json.loads(cli("inspect", DATA / "train_state", "--json", "--dtype", "fp32").out)
    assert (found["layout"], found["train_state"], found["step"]) == ("streaming", True, 2)
    assert found["dtypes"] == {"bfloat16": found["parameters"]}
    assert 1.9 < found["skipped"]["optimizer state"] / (2 * found["parameters"]) < 2.1
    assert (len(found["shards"]), found["output_dtype"], found["problem"]) == (12, "float32", None)
    assert sum(sizes) < found["source_bytes"] / 5


def test_inspect_predicts_the_output(out):
    found = streamconv.inspect(SAMPLE, tokenizer=SAMPLE / "tokenizer.model")
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE / "tokenizer.model")
    sizes = {name: len(content) for name, content in contents(out).items()}
    assert found.shards.items() < sizes.items()
    assert found.output_bytes == sum(sizes.values())


def test_inspect_describes_what_it_cannot_convert(cli, run_folder):
    conflict = cli("inspect", DATA / "theta_conflict")
    assert conflict.code == 1
    assert re.search(
        r"EasyLM checkpoint.*hidden_size +24.*cannot be converted: .*theta", conflict.out, re.DOTALL
    )
    os.truncate(run_folder / "streaming_params", 30_000)
    cut = streamconv.inspect(run_folder)
    assert (cut.layout, cut.tensors) == ("streaming", 8)
    assert "cut short" in cut.problem


def digests(folder):
    return {name: hashlib.sha256(value.tobytes()).hexdigest() for name, value in load_tensors(folder).items()}


def test_the_drop_in_script_writes_the_originals_bytes_over_an_earlier_model(out):
    out.mkdir()
    (out / "pytorch_model.bin").write_text("old")
    flags = [f"--load_checkpoint=params::{SAMPLE}/streaming_params", "--output_dir", out, "--model_size="]
    flags += ["--tokenizer_path", SAMPLE / "tokenizer.model"]
    subprocess.run([sys.executable, ROOT / "scripts/convert_easylm_to_hf.py", *flags], check=True)
    assert digests(out) == json.loads((SAMPLE / "original_fp16_sha256.json").read_text())
    assert (out / "tokenizer.json").exists()
    assert not (out / "pytorch_model.bin").exists()


def test_the_drop_in_takes_the_later_flags(drop_in, out):
    flags = "--llama.base_model llama2_7b --llama.hidden_size=24 --llama.intermediate_size 40 "
    flags += (
        "--llama.num_hidden_layers=3 --llama.num_attention_heads=4 --llama.scan_mlp --llama.remat_policy=x"
    )
    assert drop_in("--load_checkpoint", DATA / "flax_fp16", "--output_dir", out, *flags.split()).code == 0
    config = config_of(out)
    assert (config["rms_norm_eps"], config["num_key_value_heads"], config["torch_dtype"]) == (
        1e-5,
        2,
        "float16",
    )


def test_the_drop_in_gives_advice_in_its_own_flags(drop_in, out):
    flags = ["--output_dir", out, "--load_checkpoint"]
    drop_in(*flags, DATA / "theta_conflict").refused("--llama.rope_theta=10000")
    drop_in(*flags, DATA / "gqa", "--model_size=70b3").refused("70b3 does not fit")
    drop_in(*flags, DATA / "diff/diff").refused("--base")
    assert drop_in(*flags, DATA / "diff/diff", "--base", DATA / "diff/base", *FLAGS).code == 0
    drop_in(*flags, DATA / "gqa", "--llama.hiden_size=3").refused("--llama.hiden_size", code=2)


@pytest.mark.parametrize("flag", ["--is_reward_model", "--is_reward_model=True"])
def test_the_drop_in_and_reward_models(drop_in, out, flag):
    drop_in("--load_checkpoint", DATA / "gqa", "--output_dir", out, flag).refused("no score/kernel")
    assert drop_in(flag, "--load_checkpoint", DATA / "reward", "--output_dir", out).code == 0
    assert config_of(out)["architectures"] == ["LlamaForSequenceClassification"]


@pytest.mark.parametrize("fixture", ["gemma", "olmo", "gptj", "mistral"])
def test_the_drop_in_converts_any_family(drop_in, out, fixture):
    assert drop_in("--load_checkpoint", DATA / fixture, "--output_dir", out).code == 0
    assert (config_of(out)["model_type"], config_of(out)["torch_dtype"]) == (fixture, "float16")


@pytest.mark.parametrize("closed", ["1", "2", "1 2"])
@pytest.mark.parametrize("source", [SAMPLE, DATA / "theta_conflict"])
def test_closed_streams_give_no_traceback_and_no_stray_bytes(out, closed, source):
    redirect = " ".join(f"{number}>&-" for number in closed.split())
    command = ["sh", "-c", f'"$@" {redirect}', "sh", *COMMAND, "convert", source, out]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, "Traceback" in finished.stdout + finished.stderr) == (
        source != SAMPLE,
        False,
    )
    assert source != SAMPLE or streamconv.verify(SAMPLE, out)


INTERRUPTED_AT_NUMPY = """
import os, signal, sys
def interrupt(event, args):
    if event == "import" and args[0] == "numpy":
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt)
from streamconv.cli.main import main
sys.exit(main())
"""


def test_ctrl_c_during_start_up():
    finished = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_AT_NUMPY, "inspect", SAMPLE], capture_output=True
    )
    assert (finished.returncode, finished.stderr.count(b"\n")) == (130, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda out: streamconv.convert(None, out),
        lambda out: streamconv.convert(SAMPLE, b"out"),
        lambda out: streamconv.convert(SAMPLE, out, dtype=16),
        lambda out: streamconv.convert(SAMPLE, out, settings=["a"]),
        lambda out: streamconv.convert(SAMPLE, out, settings={1: 2}),
        lambda out: streamconv.convert(SAMPLE, out, settings={"rope_theta": object()}),
        lambda out: streamconv.convert(SAMPLE, out, overwrite="no"),
        lambda out: streamconv.convert(SAMPLE, out, no_metadata="false"),
        lambda out: streamconv.convert(SAMPLE, out, executor=4),
        lambda out: streamconv.convert(SAMPLE, out, on_progress=True),
        lambda out: streamconv.convert(SAMPLE, out, step=1.5),
        lambda out: streamconv.inspect(SAMPLE, preset=7),
        lambda out: streamconv.verify(SAMPLE, out, max_memory=[]),
        lambda out: streamconv.to_easylm(DATA / "reverse_gqa/hf", out, tokenizer=SAMPLE),
        lambda out: streamconv.score(DATA / "reverse_gqa/hf", text=5),
        lambda out: streamconv.score(DATA / "reverse_gqa/hf", ids="12"),
        lambda out: streamconv.score(DATA / "reverse_gqa/hf", ids=[1, 2], max_loss="3"),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(out, call):
    with pytest.raises(streamconv.UsageError):
        call(out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("args", "code", "kind"),
    [
        (["convert", DATA / "theta_conflict", "unwritten"], 1, "InputError"),
        (["inspect", DATA / "theta_conflict"], 1, "InputError"),
        (["inspect", DATA / "absent"], 1, "StorageError"),
        (["verify", DATA / "tulu_ppo_value", DATA / "reverse_gqa/hf"], 1, "MismatchError"),
        (["convert"], 2, "UsageError"),
    ],
)
def test_a_failure_as_json(cli, args, code, kind):
    outcome = cli(*args, "--json")
    error = json.loads(outcome.out)["error"]
    outcome.refused(error.pop("message"), code=code)
    assert error == {"type": kind, "retry": False}


@pytest.mark.parametrize("command", ["", "convert", "inspect", "verify", "to-easylm", "score"])
def test_help_ends_with_an_example_that_parses(capsys, command):
    with pytest.raises(SystemExit):
        build_parser().parse_args([*command.split(), "--help"])
    *_, heading, example = capsys.readouterr().out.splitlines()
    assert (heading, build_parser().parse_args(example.split()[1:]).command) == (
        "example:",
        command or "convert",
    )


def test_a_repository_without_its_scheme_gets_the_hint(cli, out):
    cli("convert", "some-owner/model-7b", out).refused("hf://some-owner/model-7b")
    for flag in ("--base", "--tokenizer", "--config"):
        cli("convert", DATA / "gqa", out, flag, "some-owner/model-7b").refused("hf://some-owner/model-7b")


@pytest.mark.parametrize("command", ["convert", "to-easylm"])
def test_gguf_is_left_to_llama_cpp(cli, tmp_path, command):
    cli(command, DATA / "gqa", tmp_path / "model.GGUF").refused("llama.cpp", "docs/recipes.md", code=2)


@pytest.mark.parametrize(
    ("flag", "one", "other"), [("--dtype", "fp16", "bf16"), ("--set", "top_k=1", "TOP_K=2")]
)
def test_a_flag_given_twice_must_agree(cli, out, flag, one, other):
    cli("convert", DATA / "gqa", out, flag, one, flag, other).refused("given twice", code=2)
    assert cli("convert", DATA / "gqa", out, flag, one, flag, one).code == 0


def test_python_takes_numpys_numbers(out):
    settings = {
        "eos_token_id": np.array([2, 3]),
        "max_position_embeddings": np.int32(99),
        "top_p": np.float32(0.5),
    }
    result = streamconv.convert(
        DATA / "gqa", out, step=np.int64(2), max_memory=np.int64(2**30), settings=settings, overwrite=np.True_
    )
    assert [result.settings[key].value for key in settings] == [[2, 3], 99, 0.5]
    assert streamconv.score(out, ids=np.arange(5), max_loss=np.float32(99)).tokens == 5
