"""Files beside a model or an adapter that may hold weights."""

import shutil

import pytest

import streamconv
from tests.support import CASES, DATA, fill
from tests.support.checkpoints import assert_same_tensors, load_tensors

ADAPTER, BASE = CASES / "weights_beside_adapter/adapter", CASES / "weights_beside_adapter/base"


@pytest.mark.parametrize(
    ("source", "flags", "name"),
    [
        (ADAPTER, ["--base", BASE], "trainable_params.bin"),
        (CASES / "tuned_beside_base/hf", [], "hf_model_0001_0.pt"),
    ],
)
def test_weights_that_are_not_read_stop_the_command(cli, out, source, flags, name):
    for command in ("convert", "to-easylm"):
        cli(command, source, out, *flags).refused(f"--ignore-file {name}")
    assert cli("convert", source, out, *flags, "--ignore-file", name.upper()).code == 0
    assert f"Not compared: whether {name}" in cli("verify", source, out, *flags).out


def test_what_0_4_0_wrote_without_them_still_verifies(cli):
    assert cli("verify", CASES / "tuned_beside_base/hf", DATA / "released/0.4.0/unread_file").code == 0


def test_ordinary_folders_raise_no_alarm(tmp_path):
    names = """
        training_args.bin optimizer.pt scheduler.pt rng_state_3.pth scaler.pt optimizer.bin recipe_state.pt
        consolidated.safetensors consolidated.00.pth tf_model.h5 model.onnx model.Q4.gguf flax_model.msgpack
        optim_world_size_8_rank_0.pt extra_state_world_size_8_rank_0.pt
        model.fp16.safetensors ._model.safetensors checkpoint-5/model.safetensors original/other.pth
    """
    folder = fill(shutil.copytree(BASE, tmp_path / "hf"), dict.fromkeys(names.split(), "x"))
    assert streamconv.inspect(folder).problem is None


def test_the_bases_files_count_only_when_its_weights_are_added(cli, tmp_path, out):
    base = fill(shutil.copytree(BASE, tmp_path / "base"), {"value_head.safetensors": "x"})
    assert cli("convert", BASE, out, "--base", base).code == 0
    flags = [ADAPTER, tmp_path / "merged", "--base", base, "--ignore-file=trainable_params.bin"]
    cli("convert", *flags).refused("--ignore-file value_head.safetensors")
    assert cli("convert", *flags, "--ignore-file=value_head.safetensors").code == 0


def test_an_adapter_beside_whole_weights(cli, tmp_path, out):
    streamconv.convert(ADAPTER, tmp_path / "merged", base=BASE, ignore_file="*.bin")
    streamconv.convert(BASE, both := tmp_path / "both")
    shutil.copytree(ADAPTER, both, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.bin"))

    cli("convert", both, out).refused("--base", "--ignore-file adapter_model.safetensors")
    streamconv.convert(both, tmp_path / "whole", ignore_file="adapter_model.safetensors")
    assert_same_tensors(load_tensors(tmp_path / "whole"), load_tensors(BASE))

    cli("convert", both, out, "--base", BASE).refused("--ignore-file 'model-*-of-00003.safetensors'")
    streamconv.convert(both, out, base=BASE, ignore_file="model-*-of-00003.safetensors")
    streamconv.convert(both, tmp_path / "on itself", base=both)
    for folder in (out, tmp_path / "on itself"):
        assert_same_tensors(load_tensors(folder), load_tensors(tmp_path / "merged"))
    streamconv.verify(both, out, base=BASE)


def test_shards_may_be_named_one_by_one_and_the_bases_own_are_still_read(tmp_path, out):
    streamconv.convert(BASE, base := tmp_path / "base")
    both = shutil.copytree(ADAPTER, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    names = ["trainable_params.bin", *(path.name for path in base.glob("*.safetensors"))]
    assert streamconv.convert(both, out, base=base, ignore_file=names).tensors == 21


@pytest.mark.parametrize("is_base", [False, True])
def test_one_of_two_sets_of_weights_may_be_ignored(cli, tmp_path, out, is_base):
    stale = CASES / "stale_single/hf"
    run = streamconv.to_easylm(stale, tmp_path / "run", ignore_file="model.safetensors").output
    flags = [run, out, "--base", stale] if is_base else [stale, out]
    cli("convert", *flags).refused("two different sets", "--ignore-file")
    assert cli("convert", *flags, "--ignore-file=model.safetensors").code == 0


def test_a_pattern_that_hides_the_model_itself_is_named(cli, out):
    cli("convert", BASE, out, "--ignore-file=*.safetensors").refused("--ignore-file leaves no model")
