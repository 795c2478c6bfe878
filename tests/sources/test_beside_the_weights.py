"""Flax folders, and the files that lie near a checkpoint."""

import shutil

import msgpack
import numpy as np
import pytest

import streamconv
from tests.support import CASES, DATA, config_of, edit, fill
from tests.support.checkpoints import load_tensors, random_params, save, save_folder
from tests.support.meta import random_model, torch_save, write_meta

FLAX = CASES / "flax_llama/hf"


def assert_is_the_flax_llama(folder):
    logits = streamconv.score(folder, ids=np.arange(5, 45) * 7 % 200, keep_logits=True).logits
    assert np.abs(logits - np.load(FLAX.parent / "logits.npy").reshape(logits.shape)).max() < 1e-4
    assert config_of(folder)["model_type"] == "llama"


@pytest.mark.parametrize("source", [FLAX, FLAX / "flax_model.msgpack"])
def test_a_flax_folder_is_read_with_its_config(tmp_path, out, source):
    streamconv.convert(source, out)
    assert_is_the_flax_llama(out)
    streamconv.verify(source, out)
    streamconv.convert(streamconv.to_easylm(source, tmp_path / "back").output, tmp_path / "again")
    assert_is_the_flax_llama(tmp_path / "again")


def test_a_flax_folder_in_shards(cli, tmp_path, out):
    tree = msgpack.unpackb((FLAX / "flax_model.msgpack").read_bytes())
    names = {key: f"flax_model-0000{number}-of-00002.msgpack" for number, key in enumerate(tree, 1)}
    folder = fill(tmp_path / "hf", {name: msgpack.packb({key: tree[key]}) for key, name in names.items()})
    shutil.copy(FLAX / "config.json", folder)
    cli("convert", folder, out).refused("an index of their shards")
    streamconv.convert(fill(folder, {"flax_model.msgpack.index.json": {"weight_map": names}}), out)
    assert_is_the_flax_llama(out)


def test_shared_names_never_decide_the_family(cli, tmp_path, out):
    bare = shutil.copy(FLAX / "flax_model.msgpack", tmp_path / "weights")
    shutil.copy(FLAX / "config.json", tmp_path)
    cli("convert", bare, out).refused("several families share", "--config")
    streamconv.convert(bare, out, config=FLAX)
    assert_is_the_flax_llama(out)
    streamconv.verify(bare, out)


@pytest.mark.parametrize("name", ["tf_model.h5", "model.onnx", "weights.npz", "model.pt"])
def test_weights_that_we_cannot_read_are_named(cli, tmp_path, out, name):
    cli("convert", fill(tmp_path / "hf", {name: b"x", "config.json": {}}), out).refused(f"has {name}")


@pytest.mark.parametrize("kept", [0, 3])
def test_a_stray_file_that_hides_the_shards_is_named(cli, tmp_path, out, kept):
    streamconv.convert(DATA / "gqa", folder := tmp_path / "hf")
    save_folder(folder, dict(list(load_tensors(folder).items())[:kept]), **config_of(folder))
    cli("convert", folder, out).refused("two different sets of weights, model.safetensors and")


def test_cached_rotary_tables_are_left_out(tmp_path, out):
    tensors = load_tensors(DATA / "reverse_gqa/hf")
    tables = {
        f"model.layers.0.self_attn.rotary_emb.{name}_cached": np.ones((1, 1, 8, 4)) for name in ("cos", "sin")
    }
    streamconv.convert(
        save_folder(tmp_path / "hf", tensors | tables, **config_of(DATA / "reverse_gqa/hf")), out
    )
    assert load_tensors(out).keys() == tensors.keys()


def test_what_mistral_finetune_writes(out):
    streamconv.convert(CASES / "mistral_finetune/consolidated", out)
    assert config_of(out)["max_position_embeddings"] == 32_768
    assert (out / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("keys", "context"),
    [({}, 4096), ({"rope_theta": 1e6}, 16_384), ({"rope_theta": 5e5}, 8192), ({"norm_eps": 1e-6}, None)],
)
def test_metas_context_is_the_published_one_or_is_asked_for(tmp_path, keys, context):
    tensors, params = random_model()
    found = streamconv.inspect(write_meta(tmp_path / "meta", tensors, params | keys, 1))
    if context:
        assert found.settings["max_position_embeddings"].value == context
    else:
        assert "--set max_position_embeddings=" in found.problem


def test_norms_may_drift_between_metas_parts(tmp_path, out):
    def save_drifted(path, tensors):
        drift = 0.01 * ("01" in path.name)
        torch_save(path, [(name, value + np.float32(drift * ("norm" in name))) for name, value in tensors])

    tensors, params = random_model(dtype="f4")
    streamconv.convert(write_meta(tmp_path / "meta", tensors, params, 2, save=save_drifted), out)
    assert np.array_equal(load_tensors(out)["model.norm.weight"], tensors["norm.weight"])


def test_a_theta_that_the_flax_classes_ignore_is_asked_about(cli, tmp_path, out):
    source = shutil.copytree(FLAX, tmp_path / "flax")
    edit(source / "config.json", rope_theta=500_000)
    cli("convert", source, out).refused("--set rope_theta=10000", "--set rope_theta=500000")
    streamconv.convert(source, out, settings={"rope_theta": 10_000})
    assert_is_the_flax_llama(out)


def test_metas_params_serve_as_a_config(cli, tmp_path, out):
    source = save(tmp_path / "model", random_params())
    fill(tmp_path, {"params.json": {"dim": 16, "n_heads": 4, "norm_eps": 1e-5}})
    assert cli("convert", source, out, "--config", tmp_path / "params.json").code == 0
    assert (config_of(out)["num_attention_heads"], config_of(out)["rms_norm_eps"]) == (4, 1e-5)
