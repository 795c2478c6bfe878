"""Converted folders in transformers, against the logits of the Flax models and against `score`."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers

import streamconv
from tests.support import (
    CASES,
    DATA,
    FIXTURES,
    ROOT,
    TOOLS,
    arguments,
    expected,
    flax_logits,
)
from tests.support.checkpoints import random_params, save, save_metadata


def convert_fixture(cli, fixture, out):
    source, flags = arguments(fixture)
    assert cli("convert", source, out, *flags).code == 0


@pytest.mark.parametrize("fixture", FIXTURES)
def test_logits_match_flax_in_transformers_5(cli, out, fixture):
    convert_fixture(cli, fixture, out)
    wanted, flax = expected(fixture)["config"], flax_logits(fixture)
    model, report = getattr(transformers, wanted["architectures"][0]).from_pretrained(
        out, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        logits = model(torch.tensor(flax["ids"])).logits.numpy()
    assert np.abs(logits - flax["logits"]).max() < expected(fixture).get("tolerance", 1e-4)


def test_the_sample_speaks_finnish(cli, out):
    convert_fixture(cli, "sample", out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    prompt = tokenizer("The grey wolf sleeps by the lake. In Finnish:", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    assert tokenizer.decode(answer, skip_special_tokens=True) == expected("sample")["text"]


def test_logits_match_in_transformers_4(cli, tmp_path):
    for fixture in FIXTURES:
        convert_fixture(cli, fixture, tmp_path / fixture)
    probe = [TOOLS / "transformers4/bin/python", ROOT / "tests/support/probe_logits.py", DATA, tmp_path]
    errors = json.loads(subprocess.run(probe, check=True, stdout=subprocess.PIPE).stdout)
    assert errors.pop("version").startswith("4.57.")
    assert sorted(errors) == FIXTURES
    assert [name for name in errors if not errors[name] < expected(name).get("tolerance", 1e-4)] == []


@pytest.mark.parametrize("through", ["metadata", "config"])
def test_llama_31_rope_scaling_reaches_transformers_and_score(tmp_path, out, through):
    bare = tmp_path / "run/streaming_params"
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
    params = random_params(head_dim=32, dtype="f4")
    save(bare, {name: value * 8 if value.ndim == 2 else value for name, value in params.items()})
    if through == "metadata":
        save_metadata(
            bare.parent, num_attention_heads=4, rms_norm_eps=1e-6, use_scaled_rope=True, rope_theta=500000
        )
        streamconv.convert(bare, out)
    else:
        sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        sizes |= {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 131072}
        transformers.LlamaConfig(**sizes, num_attention_heads=4, rope_parameters=rope).save_pretrained(
            tmp_path
        )
        streamconv.convert(bare, out, config=tmp_path / "config.json")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert (model.config.rope_parameters, model.config.max_position_embeddings) == (rope, 131072)
    ids = np.random.default_rng(0).integers(50, size=200)
    wanted = model(torch.tensor(ids[None])).logits[0].detach().numpy()
    assert np.abs(streamconv.score(out, ids=ids, keep_logits=True).logits - wanted).max() < 1e-3
    unscaled = streamconv.score(out, ids=ids, keep_logits=True, settings={"rope_scaling": None})
    assert np.abs(unscaled.logits - wanted).max() > 0.02


def test_a_folder_saved_by_transformers_with_many_bands_and_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 1300, "hidden_size": 32, "intermediate_size": 1100, "num_hidden_layers": 2}
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=1, rope_parameters=rope
    )
    config.initializer_range = 0.2
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    ids = torch.randint(1300, (1, 600))
    wanted, found = model(ids, labels=ids), streamconv.score(tmp_path, ids=ids[0].tolist())
    assert found.loss == pytest.approx(wanted.loss.item(), abs=1e-4)
    likeliest = wanted.logits[0, -1].softmax(0).topk(5)
    assert [token.id for token in found.next_tokens] == likeliest.indices.tolist()
    assert [token.probability for token in found.next_tokens] == pytest.approx(
        likeliest.values.tolist(), abs=1e-5
    )


@pytest.mark.parametrize("window", [9, 300])
def test_a_sliding_window_scores_as_in_transformers(tmp_path, window):
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2}
    config = transformers.MistralConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=window
    )
    config.initializer_range = 0.2
    model, ids = transformers.MistralForCausalLM(config), torch.randint(99, (1, 1500))
    model.save_pretrained(tmp_path)
    assert streamconv.score(tmp_path, ids=ids[0].tolist(), max_memory="64MiB").loss == pytest.approx(
        model(ids, labels=ids).loss.item(), abs=1e-4
    )


@pytest.mark.parametrize("fixture", ["gemma", "olmo", "gptj", "mistral"])
def test_the_config_that_transformers_saves_stands_in_for_metadata(cli, tmp_path, out, fixture):
    convert_fixture(cli, fixture, tmp_path / "a")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "saved")
    streamconv.convert(DATA / fixture, out, no_metadata=True, config=tmp_path / "saved")
    flax = flax_logits(fixture)
    logits = streamconv.score(out, ids=flax["ids"][0], keep_logits=True).logits
    assert np.abs(logits - flax["logits"][0]).max() < expected(fixture).get("tolerance", 1e-4)
    # transformers 5 saves the tanh approximation in place of Gemma's exact GELU.
    accepted = {"hidden_act": "gelu_pytorch_tanh"} if fixture == "gemma" else {}
    streamconv.verify(DATA / fixture, tmp_path / "saved", settings=accepted)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tokenizer", [CASES / "pad_token", DATA / "sample/tokenizer.model"])
def test_a_reward_model_scores_a_padded_batch_as_each_text_alone(out, tokenizer, side):
    streamconv.convert(DATA / "reward", out, tokenizer=tokenizer)
    tokenize = transformers.AutoTokenizer.from_pretrained(out, padding_side=side)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out, dtype=torch.float32)
    texts = [
        f"Hi{tokenize.eos_token}",
        "The grey wolf sleeps by the lake.",
        f"The fox runs{tokenize.eos_token}",
    ]
    options = {"return_tensors": "pt", "return_token_type_ids": False}
    alone = torch.cat([model(**tokenize(text, **options)).logits for text in texts])
    assert torch.allclose(model(**tokenize(texts, padding=True, **options)).logits, alone, atol=1e-4)
    assert tokenize.pad_token_id == model.config.pad_token_id != tokenize.eos_token_id


@pytest.mark.parametrize("end", [257, 258, 259])
def test_generation_stops_at_every_end_token(out, end):
    streamconv.convert(DATA / "gqa", out, tokenizer=CASES / "stop_list")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    forced = model.generate(torch.tensor([[256, 5]]), max_new_tokens=9, sequence_bias=[[[end], 1e4]])
    assert forced.tolist() == [[256, 5, end]]
