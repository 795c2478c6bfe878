"""Meta's layout as torch.save writes it, against transformers' own converter. No real files were at hand."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.sources.meta_folder import SINGLE_FILE
from tests.support import ROOT, TOOLS, config_of, fill
from tests.support.meta import random_model, write_meta

CONVERTERS = TOOLS / "llama-converter/transformers/models"
LLAMA = [str(CONVERTERS / "llama/convert_llama_weights_to_hf.py"), "write_model"]
MISTRAL = [str(CONVERTERS / "mistral/convert_mistral_weights_to_hf.py"), "convert_and_write_model"]

LLAMA3 = {"rope_theta": 5e5, "vocab_size": 128_256}
# The converter's name for the release, the count of parts, the heads for keys, and more for params.json.
LLAMAS = {
    "llama1_7b": ("1", 1, 8, {"norm_eps": 1e-6}),
    "llama1_65b": ("1", 8, 8, {}),
    "llama2_70b": ("2", 2, 4, {}),
    "llama3_70b": ("3", 4, 4, LLAMA3),
    "llama31_70b": ("3.1", 2, 2, LLAMA3 | {"use_scaled_rope": True}),
}
MISTRALS = {"mistral_v01": {"sliding_window": 16}, "mistral_v03": {"rope_theta": 1e6}}
MODELS = [*LLAMAS, *MISTRALS]


def as_torch(array):
    return torch.from_numpy(array.astype(np.float32)).bfloat16()


def save_in_one_storage(path, tensors):
    """In Meta's files, many tensors are views of one storage."""
    tensors = {name: as_torch(array) for name, array in tensors}
    storage = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
    views = storage.split([tensor.numel() for tensor in tensors.values()])
    torch.save(
        {name: view.view(tensors[name].shape) for name, view in zip(tensors, views, strict=True)}, path
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with NAME in Meta's layout, and NAME.hf from transformers' converter."""
    root, jobs = tmp_path_factory.mktemp("meta"), []
    for name, (release, count, kv, more) in LLAMAS.items():
        vocab = more.get("vocab_size", 96)
        tensors, params = random_model(dim=64, heads=8, kv=kv, ffn=176, vocab=vocab)
        write_meta(root / name, tensors, params | more, count, int(release < "3"), save_in_one_storage)
        paths = {"input_base_path": str(root / name), "model_path": str(root / f"{name}.hf")}
        jobs.append([*LLAMA, paths | {"num_shards": count, "llama_version": release, "vocab_size": vocab}])
    for name, more in MISTRALS.items():
        tensors, params = random_model(dim=64, heads=8, kv=2, ffn=176, vocab=96)
        del params["multiple_of"]
        fill(
            root / name,
            {"params.json": params | {"head_dim": 8, "hidden_dim": 176, "vocab_size": 96, **more}},
        )
        save_file({key: as_torch(array) for key, array in tensors.items()}, root / name / SINGLE_FILE)
        paths = {"input_dir": str(root / name), "output_dir": str(root / f"{name}.hf")}
        jobs.append([*MISTRAL, paths | {"max_position_embeddings": 32_768, "modules_are_split": False}])
    probe = ROOT / "tests/support/probe_meta_converter.py"
    subprocess.run([TOOLS / "transformers4/bin/python", probe, json.dumps(jobs)], check=True)
    return root


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def logits_of(folder):
    """Far positions, at which a wrong rope_theta or scaling shows."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.arange(64)[None], position_ids=torch.arange(0, 2048, 32)[None]).logits


def assert_same_tensors(folder, oracle):
    ours, theirs = tensors_in(folder), tensors_in(oracle)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype
        assert torch.equal(ours[name], tensor), name


def left_open(models, name):
    if name == "llama1_7b":  # Llama 2's 7B chat model has the same keys.
        return {"max_position_embeddings": 2048}
    """use_scaled_rope gives no factor, and our tiny model is of no size that would tell."""
    scaling = config_of(models / f"{name}.hf").get("rope_scaling")
    return {"rope_scaling": scaling} if scaling else {}


@pytest.mark.parametrize("name", MODELS)
def test_convert_gives_what_transformers_converter_gives(models, out, name):
    streamconv.convert(models / name, out, settings=left_open(models, name))
    assert_same_tensors(out, models / f"{name}.hf")
    assert torch.equal(logits_of(out), logits_of(models / f"{name}.hf"))
    assert config_of(out)["model_type"] == config_of(models / f"{name}.hf")["model_type"]
    streamconv.verify(models / name, out)


@pytest.mark.parametrize("name", MODELS)
def test_to_easylm_gives_the_checkpoint_of_that_converters_folder(models, tmp_path, name):
    streamconv.to_easylm(models / name, tmp_path / "direct", settings=left_open(models, name))
    streamconv.to_easylm(models / f"{name}.hf", tmp_path / "through")
    assert (tmp_path / "direct").read_bytes() == (tmp_path / "through").read_bytes()
    streamconv.verify(models / name, tmp_path / "direct", settings=left_open(models, name))
