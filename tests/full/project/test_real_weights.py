"""SmolLM2 (by Hugging Face, Apache 2.0), written as an EasyLM checkpoint and converted back."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import streamconv
from tests.project.test_docs import block
from tests.support import config_of, fill
from tests.support.checkpoints import LAYER_NAMES, assert_same_tensors, load, load_tensors, save

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def published():
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json", "special*.json"]
    return Path(snapshot_download(NAME, allow_patterns=files))


@pytest.fixture(scope="module")
def checkpoint(published, tmp_path_factory):
    tensors = load_tensors(published)
    params = {
        "transformer/wte/embedding": tensors["model.embed_tokens.weight"],
        "transformer/ln_f/kernel": tensors["model.norm.weight"],
    }
    for layer in range(30):
        for easylm, hf in LAYER_NAMES.items():
            weight = tensors[f"model.layers.{layer}.{hf}.weight"]
            if easylm.endswith(("wq", "wk")):  # Interleave the two halves of each head.
                weight = weight.reshape(-1, 2, 32, 576).transpose(0, 2, 1, 3).reshape(weight.shape)
            params[f"transformer/h/{layer}/{easylm}/kernel"] = weight.T
    return save(tmp_path_factory.mktemp("smol") / "streaming_params", dict(sorted(params.items())), "params/")


@pytest.fixture(scope="module")
def converted(checkpoint, published):
    streamconv.convert(checkpoint, checkpoint.parent / "hf", config=published, tokenizer=published)
    return checkpoint.parent / "hf"


def test_the_published_tensors_come_back(checkpoint, converted, published):
    assert_same_tensors(load_tensors(converted), load_tensors(published))
    assert streamconv.verify(checkpoint, converted).parameters == 134_515_008


def test_the_same_greedy_text(converted, published):
    def answer(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        chat = [{"role": "user", "content": "What is the capital of Finland?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False)[0])

    ours = answer(converted)
    assert ours == answer(published)
    assert "Helsinki" in ours


def test_wrong_settings_score_clearly_worse(checkpoint, converted, published, tmp_path):
    def loss_when_converted_with(**options):
        options |= {"config": published / "config.json", "tokenizer": published}
        assert "contradict" in streamconv.inspect(checkpoint, **options).problem
        options["no_weight_check"] = True
        return streamconv.score(
            streamconv.convert(checkpoint, tmp_path, overwrite=True, **options).output
        ).loss

    right = streamconv.score(converted).loss
    wrong = {
        "3 heads": loss_when_converted_with(settings={"num_attention_heads": 3}),
        "18 heads": loss_when_converted_with(settings={"num_attention_heads": 18}),
        "half layout": loss_when_converted_with(rope_layout="half"),
        "theta 10,000": streamconv.score(converted, settings={"rope_theta": 10_000}).loss,
        "theta 500,000": streamconv.score(converted, settings={"rope_theta": 500_000}).loss,
    }
    print(f"right: {right:.2f}", *(f"{name}: {loss:.2f}" for name, loss in wrong.items()), sep="\n")
    assert wrong.pop("theta 10,000") > right + 0.1
    assert wrong.pop("theta 500,000") > right + 0.02
    assert min(wrong.values()) > right + 2


def test_the_way_back_from_the_hub_and_forward_again(checkpoint, published, tmp_path, out):
    back = streamconv.to_easylm(
        f"hf://{NAME}", tmp_path / "model.easylm", settings={"tie_word_embeddings": True}
    )
    assert_same_tensors(load(tmp_path / "model.easylm"), load(checkpoint))
    streamconv.verify(back.output, published)
    streamconv.convert(back.output, out, config=back.config)
    assert_same_tensors(load_tensors(out), load_tensors(published))


def test_the_weights_show_the_head_size_in_both_layouts(checkpoint, published):
    assert [streamconv.inspect(source).rotary_period for source in (checkpoint, published)] == [64, 32]
    problem = streamconv.inspect(checkpoint, settings={"tie_word_embeddings": True}).problem
    assert "fits --set num_attention_heads=9 --rope-layout interleaved" in problem


def test_the_readmes_loop_gives_the_published_tensors_back(published, tmp_path, out):
    """Training is stood in for by what a trainer saves at step 0: the imported weights, and its metadata."""
    imported = streamconv.to_easylm(f"hf://{NAME}", tmp_path / "base.easylm")
    assert [trainer.name for trainer in imported.trainers if not trainer.problem] == [
        "Tulu",
        "antra-tess's fork",
    ]
    config = json.loads(Path(imported.config).read_text())
    flags = dict.fromkeys(
        ["num_epochs", "llama.rope_theta", "llama.use_hf_rotary_emb", "llama.use_scaled_rope"]
    )
    for step in (0, 1):
        fill(
            tmp_path,
            {
                f"run/metadata_{step}.pkl": pickle.dumps(
                    {"step": step, "variant": flags, "llama_config": config}
                )
            },
        )
        os.link(imported.output, tmp_path / f"run/streaming_params_{step}")
    streamconv.convert(tmp_path / "run", out, step="latest", base=f"hf://{NAME}")
    assert streamconv.verify(tmp_path / "run", out, base=published).unchecked_settings == []
    generation = config_of(published, "generation_config.json")
    assert generation | {"_from_model_config": True} == config_of(out, "generation_config.json") | {
        "_from_model_config": True
    }
    wanted = load_tensors(published)
    assert_same_tensors(load_tensors(out), wanted | {"lm_head.weight": wanted["model.embed_tokens.weight"]})
    assert streamconv.score(out).loss == pytest.approx(streamconv.score(published).loss)


def test_the_readmes_first_commands_work_as_pasted(tmp_path):
    install, commands = block("README.md", "streamconv").split("\n", 1)
    assert install.startswith("pip install")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", commands],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert b"hf matches base.easylm" in done.stdout
    assert float(re.search(rb"loss +(\S+)", done.stdout)[1]) == pytest.approx(2.80, abs=0.01)


def test_an_end_token_that_is_also_the_unknown_token_stays(checkpoint, published, tmp_path):
    base = fill(tmp_path, {"config.json": config_of(published) | {"eos_token_id": [2, 0]}})
    assert streamconv.inspect(checkpoint, config=base, tokenizer=published).settings[
        "eos_token_id"
    ].value == [2, 0]
