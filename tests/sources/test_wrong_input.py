"""Each mistake gets one message that names its cause, and leaves nothing behind."""

import bz2
import gzip
import lzma
import os
import pickle
import shutil

import numpy as np
import pytest

import streamconv
from tests.support import CASES, DATA, fill
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, record, save, save_metadata, stacked

GOOD = (DATA / "gqa/streaming_params").read_bytes()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"


@pytest.fixture
def refuses(cli, out):
    def check(source, *phrases, flags=FLAGS):
        cli("convert", source, out, *flags).refused(*phrases)
        assert not out.exists()

    return check


@pytest.mark.parametrize(
    ("content", "cause", "next_step"),
    [
        (POINTER, "Git LFS pointer", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>Sign in", "HTML", "/resolve/"),
        (b"", "empty", "again"),
        (gzip.compress(GOOD), "gzip", "unpack"),
        (bz2.compress(GOOD), "bzip2", "unpack"),
        (lzma.compress(GOOD), "xz", "unpack"),
        (b"\x28\xb5\x2f\xfd....", "zstd", "unpack"),
        (b"GGUF\x03\0\0\0", "GGUF", "EasyLM"),
        (b"hello", "not an EasyLM checkpoint", "streaming_params"),
        ((DATA / "gqa/metadata.pkl").read_bytes(), "pickle", "streaming_params"),
        (GOOD[:30_000], "cut short", "again"),
        (GOOD + bytes(100), "damaged", "again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_another_kind(refuses, tmp_path, content, cause, next_step):
    (tmp_path / "file").write_bytes(content)
    refuses(tmp_path / "file", cause, next_step)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_archive(refuses, tmp_path, kind):
    refuses(shutil.make_archive(tmp_path / "run", kind, DATA / "gqa"), f"{kind} archive", "unpack")


def test_one_shard_of_a_folder(refuses, tmp_path):
    streamconv.convert(DATA / "gqa", tmp_path / "hf")
    refuses(tmp_path / "hf/model-00001-of-00004.safetensors", "safetensors")


def test_folders(refuses, tmp_path, run_folder):
    refuses(DATA / "released", "holds no model", "has 0.1.0/")
    refuses(tmp_path / "absent", "does not exist")
    refuses(DATA / "diff", "several checkpoints", "diff/base, ", "diff/diff")
    shutil.copy(run_folder / "streaming_params", run_folder / "streaming_train_state_9")
    refuses(run_folder, "several checkpoints", "--step", "streaming_params, streaming_train_state_9")
    refuses(fill(tmp_path / "orbax", {"_CHECKPOINT_METADATA": {}}), "Orbax")


def test_a_pipe_points_to_urls(refuses, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    refuses(tmp_path / "pipe", "pipe", "https://")


@pytest.mark.parametrize("prefix", ["params", "trainstate_params", "trainstate", "flax_params", "FLAX"])
def test_any_prefix_will_do(prefix, monkeypatch):
    monkeypatch.setenv("HOME", str(DATA))
    assert streamconv.inspect(f"{prefix}::~/train_state").tensors == 102


def test_a_file_cut_between_any_two_records(refuses, tmp_path):
    params = random_params()
    for kept in range(1, len(params)):
        refuses(save(tmp_path / "model", dict(list(params.items())[:kept])), "missing", "cut short")


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"transformer/h/1/attention/wv/kernel": None}, ["missing transformer/h/1/attention/wv/kernel"]),
        (
            {"transformer/h/0/attention/wq/bias": np.ones(16)},
            ["no place for: transformer/h/0/attention/wq/bias"],
        ),
        ({"transformer/h/01/ffn_norm/kernel": np.ones(16)}, ["no place for: transformer/h/01/"]),
        ({"params/lm_head/kernel": np.ones((16, 50))}, ["lm_head/kernel is repeated"]),
        ({"transformer/h/1/ffn_norm/kernel": np.ones(17)}, ["h/1/ffn_norm/kernel has shape [17]", "[16]"]),
        ({"lm_head/kernel": np.ones((50, 16))}, ["lm_head/kernel has shape [50, 16]"]),
        ({"lm_head/kernel": np.ones((16, 50), "i4")}, ["lm_head/kernel is int32"]),
        ({"transformer/wte/embedding": np.ones((0, 16))}, ["wte/embedding has shape [0, 16]"]),
        ({"transformer/ln_f/kernel": 1.0}, ["ln_f/kernel is float;"]),
    ],
)
def test_a_wrong_weight_is_named(refuses, tmp_path, change, phrases):
    params = {name: value for name, value in (random_params() | change).items() if value is not None}
    refuses(save(tmp_path / "model", params), *phrases)


def test_stacked_layers_that_fit_either_axis_need_metadata(refuses, tmp_path):
    source = save(tmp_path / "model", stacked(random_params(hidden=4, ffn=4, layers=4, heads=1, kv=1), 1))
    refuses(source, "which axis", "--metadata")
    save_metadata(tmp_path, param_scan_axis=1)
    assert streamconv.inspect(source).stack_axis == 1


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("model/decoder/layers/0/fc1/kernel", "OPT"),
        ("roberta/embeddings/word_embeddings/embedding", "RoBERTa"),
    ],
)
def test_other_families_by_their_weights(refuses, tmp_path, name, family):
    refuses(save(tmp_path / "model", {name: np.ones(2)}, "params/"), f"seems to be {family}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"opt_config": {}}), "OPT"),
        (pickle.dumps({"llama_config": {"model_type": "olmo"}}), "OLMo"),
        (pickle.dumps({"llama_config": {"rms_norm_eps": "small"}}), "rms_norm_eps"),
        (pickle.dumps([1]), "not EasyLM's metadata"),
        (pickle.dumps({"llama_config": {}})[:-3], "not a whole pickle"),
        (POINTER, "Git LFS"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metadata_that_cannot_be_used(cli, refuses, run_folder, out, content, cause):
    (run_folder / "metadata.pkl").write_bytes(content)
    refuses(run_folder, cause, "--no-metadata")
    assert cli("convert", run_folder, out, "--no-metadata", *FLAGS).code == 0


def test_diffs_and_bases_that_do_not_belong_together(refuses):
    diff, base = DATA / "diff/diff", DATA / "diff/base"
    refuses(diff, "not the base", "shapes differ", flags=(*FLAGS, "--base", DATA / "sample"))
    refuses(diff, "a diff itself", flags=(*FLAGS, "--base", diff))
    refuses(base, "the diff as SOURCE", flags=(*FLAGS, "--base", diff))
    refuses(diff, "nothing confirms", "--no-diff-check", flags=(*FLAGS, "--base", CASES / "wrong_base/base"))


def test_a_false_diff_alarm_can_be_overridden(cli, refuses, out):
    refuses(DATA / "diff/diff", "weight diff", "--no-diff-check")
    assert cli("convert", DATA / "diff/diff", out, *FLAGS, "--no-diff-check").code == 0


def test_a_diff_and_base_that_overflow(refuses, tmp_path):
    diff, base = random_params(1, dtype="f2"), random_params(dtype="f2")
    diff["transformer/ln_f/kernel"][:] = 0
    diff["lm_head/kernel"][0, 0] = base["lm_head/kernel"][0, 0] = 60000
    flags = (*FLAGS, "--allow-nonfinite", "--no-diff-check", "--base", save(tmp_path / "base", base))
    refuses(save(tmp_path / "diff", diff), "lm_head/kernel", "would become infinite", flags=flags)


def test_control_characters_in_keys_never_reach_the_terminal(cli, tmp_path, out):
    nasty = record("\x1b]0;owned\x07\r\n\x9b\u202e", np.ones(2))
    for content in (GOOD + nasty, GOOD + nasty[:-3], GOOD + nasty * 2):
        (tmp_path / "model").write_bytes(content)
        for args in (("convert", out), ("inspect",), ("inspect", "--json")):
            outcome = cli(args[0], tmp_path / "model", *args[1:])
            printed = outcome.out + outcome.err
            assert "x1b]0;owned" in printed
            assert printed.replace("\n", "").isprintable()


def test_a_dangling_link_or_a_pipe_in_a_run_folder_is_passed_over(tmp_path):
    folder = shutil.copytree(DATA / "flax_fp16", tmp_path / "run")
    (folder / "a_link").symlink_to("nowhere")
    (folder / "a_loop").symlink_to("a_loop")
    os.mkfifo(folder / "a_pipe")
    assert streamconv.inspect(folder, settings=SETTINGS).problem is None
