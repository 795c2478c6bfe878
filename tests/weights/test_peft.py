"""Merging the adapters that we write. tests/full/weights/test_peft.py has peft's own."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamconv
from tests.support import CASES, DATA, config_of, contents, edit, fill
from tests.support.checkpoints import assert_same_tensors, load_tensors
from tests.support.faulty_server import faulty_server
from tests.support.meta import torch_save

RUN, BASE = DATA / "lora_adapter/checkpoint_40", DATA / "lora_adapter/base"


@pytest.fixture
def adapter(tmp_path):
    streamconv.convert(RUN, tmp_path / "adapter", adapter=True)
    return tmp_path / "adapter"


@pytest.fixture
def base(tmp_path):
    streamconv.convert(BASE, tmp_path / "base", metadata=RUN / "metadata.pkl")
    return tmp_path / "base"


def test_it_gives_what_the_run_gives(adapter, base, tmp_path, out):
    streamconv.convert(RUN, tmp_path / "direct", base=BASE)
    with faulty_server(contents(adapter)) as server:
        streamconv.convert(server.url + "/", out, base=base)
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "direct"))
    streamconv.verify(adapter, out, base=base)
    assert streamconv.convert(adapter, out, base=base).resumed_shards == 3
    found = streamconv.inspect(adapter, base=base)
    assert (found.layout, found.adapter, found.problem) == ("peft", True, None)


def test_its_tokenizer_and_config_come_along(adapter, base, out):
    edit(shutil.copy(base / "config.json", adapter / "config.json"), quantization_config={"bits": 4}, own=1)
    pieces = {f"t{id}": id for id in range(256)}
    fill(adapter, {"tokenizer.json": {"model": {"type": "WordLevel", "vocab": pieces}}})
    streamconv.convert(adapter, out, base=base)
    assert config_of(out, "tokenizer.json")["model"]["vocab"] == pieces
    assert config_of(out)["own"] == 1
    assert "quantization_config" not in config_of(out)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"next_years_key": {"a": 1}}, "next_years_key"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"r": 8}, "gives 8"),
        ({"lora_alpha": None}, "unusable"),
        ({"alpha_pattern": {"(": 1}}, "unusable"),
        ({"target_modules": ["q_proj"]}, "does not adapt"),
        ({"layers_to_transform": 0}, "does not adapt"),
        ({"task_type": "SEQ_CLS"}, "score head"),
        ({"rank_pattern": {"a{99999999999}": 1}}, "unusable"),
        ({"target_modules": "a{99999999999}"}, "unusable"),
    ],
)
def test_a_config_that_cannot_be_followed(cli, adapter, base, out, keys, message):
    edit(adapter / "adapter_config.json", **keys)
    cli("convert", adapter, out, "--base", base).refused(message)


def test_the_wrong_base_or_none(cli, adapter, base, out):
    edit(adapter / "adapter_config.json", base_model_name_or_path="org/name")
    cli("convert", adapter, out).refused("--base", "hf://org/name")
    cli("convert", adapter, out, "--base", DATA / "sample").refused("not an adapter of this base")
    cli("convert", base, out, "--base", adapter).refused("is an adapter")


def test_a_template_without_its_vocabulary_is_not_passed_over(cli, adapter, base, out):
    template = fill(adapter, {"chat_template.jinja": "{{ messages }}"}) / "chat_template.jinja"
    assert "left behind" in cli("convert", adapter, out, "--base", base).err
    vocabulary = {"model": {"type": "WordLevel", "vocab": {f"t{id}": id for id in range(256)}}}
    fill(base, {"tokenizer.json": vocabulary})
    cli("convert", adapter, out, "--base", base).refused("chat_template.jinja but no vocabulary")
    streamconv.convert(adapter, out, base=base, chat_template=template, overwrite=True)
    assert config_of(out, "tokenizer_config.json")["chat_template"] == "{{ messages }}"


@pytest.mark.parametrize(
    ("case", "is_tied"),
    [("tied_head_new_rows", False), ("ensure_weight_tying", True), ("trainable_tokens", False)],
)
def test_the_logits_that_peft_gave(tmp_path, out, case, is_tied):
    adapter, base, wanted = (
        CASES / case / "adapter",
        CASES / case / "base",
        np.load(CASES / case / "logits.npy"),
    )
    streamconv.convert(adapter, out, base=base)
    vocab = wanted.shape[-1]
    logits = streamconv.score(out, ids=range(vocab - 16, vocab), keep_logits=True).logits
    assert np.abs(logits - wanted.reshape(logits.shape)).max() < 1e-4
    assert config_of(out)["tie_word_embeddings"] is is_tied
    streamconv.verify(adapter, out, base=base)

    streamconv.convert(
        streamconv.to_easylm(adapter, tmp_path / "model", base=base).output, tmp_path / "again"
    )
    assert all(
        np.array_equal(value, load_tensors(tmp_path / "again")[name])
        for name, value in load_tensors(out).items()
    )


def test_the_wrong_merge_of_0_4_0_fails_verify(cli):
    case = CASES / "tied_head_new_rows"
    outcome = cli(
        "verify", case / "adapter", DATA / "released/0.4.0/tied_head_new_rows", "--base", case / "base"
    )
    outcome.refused("model.embed_tokens.weight differs at [96, 0]")


def adapter_of(folder, tensors, **keys):
    folder.mkdir()
    save_file({f"base_model.model.{name}": value for name, value in tensors.items()}, folder / WEIGHTS)
    return fill(folder, {"adapter_config.json": {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | keys})


def ones(module, outputs, inputs):
    """Factors whose product is 4 everywhere."""
    return {
        f"{module}.lora_A.weight": np.ones((4, inputs), "f4"),
        f"{module}.lora_B.weight": np.ones((outputs, 4), "f4"),
    }


WEIGHTS, UP = "adapter_model.safetensors", "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("keys", "added"),
    [
        ({}, 6),
        ({"use_rslora": True}, 12),
        ({"alpha_pattern": {"down_proj": 1, r"1\.mlp\.up_proj": 10, "up_proj": 2}}, 10),
        ({"r": 8, "rank_pattern": {"up_proj": 4}}, 6),
        ({"alpha_pattern": {f"other{number}": 1 for number in range(600)} | {"up_proj": 3}}, 3),
        ({"target_modules": ["q_proj", UP], "layers_to_transform": [0]}, 6),
        ({"task_type": "CASUAL_LM", "unsloth_training_method": "qlora", "init_lora_weights": "MiCA"}, 6),
    ],
)
def test_the_scale_of_the_product(base, tmp_path, out, keys, added):
    streamconv.convert(adapter_of(tmp_path / "adapter", ones(UP, 96, 64), **keys), out, base=base)
    before, after = (load_tensors(folder)[f"{UP}.weight"].astype("f4") for folder in (base, out))
    assert np.allclose(after - before, added)


def test_only_a_key_that_we_do_not_know_can_be_ignored(cli, adapter, base, out):
    edit(adapter / "adapter_config.json", next_years_key=1)
    assert cli("convert", adapter, out, "--base", base, "--ignore-key=next_years_key").code == 0
    edit(adapter / "adapter_config.json", use_dora=True)
    cli("convert", adapter, out, "--base", base, "--ignore-key=next_years_key,use_dora").refused("use_dora")


def test_a_classifier_with_two_labels(cli, base, tmp_path, out):
    adapter = adapter_of(tmp_path / "adapter", {"score.weight": np.ones((2, 64), "f4")}, task_type="SEQ_CLS")
    cli("convert", adapter, out, "--base", base).refused("a classifier with 2 labels")


def test_fewer_rows_than_the_base_and_rows_that_nothing_holds(cli, base, tmp_path, out):
    streamconv.convert(adapter_of(tmp_path / "fewer", ones("lm_head", 250, 64)), out, base=base)
    assert config_of(out)["vocab_size"] == 250
    before, after = load_tensors(base), load_tensors(out)
    assert np.array_equal(after["model.embed_tokens.weight"], before["model.embed_tokens.weight"][:250])
    assert np.allclose(after["lm_head.weight"], before["lm_head.weight"][:250].astype("f4") + 6)

    flags = [adapter_of(tmp_path / "more", ones("lm_head", 260, 64)), tmp_path / "grown", "--base", base]
    cli("convert", *flags).refused("not known what the new rows were", "--set vocab_size=260")
    assert cli("convert", *flags, "--set=vocab_size=260").code == 0


def test_trained_rows_of_a_head_that_is_stored_the_other_way_round(tmp_path, out):
    rows = np.arange(128, dtype="f4").reshape(2, 64) / 3
    tensors = {"lm_head.token_adapter.trainable_tokens_delta": rows}
    adapter = adapter_of(tmp_path / "adapter", tensors, trainable_token_indices={"lm_head": [200, 7]})
    options = {"base": BASE, "settings": {"head_dim": 16, "rms_norm_eps": 1e-5, "rope_theta": 1e4}}
    streamconv.convert(adapter, out, **options)
    streamconv.convert(BASE, tmp_path / "plain", settings=options["settings"], dtype="fp32")
    wanted = load_tensors(tmp_path / "plain")["lm_head.weight"].copy()
    wanted[[200, 7]] = rows
    assert np.array_equal(load_tensors(out)["lm_head.weight"], wanted)


def test_a_gemma_is_untied_only_on_request(cli, tmp_path, out):
    streamconv.convert(DATA / "gemma", base := tmp_path / "base")
    adapter = adapter_of(tmp_path / "adapter", ones("lm_head", 256, config_of(base)["hidden_size"]))
    cli("convert", adapter, out, "--base", base).refused("llama.cpp", "--set tie_word_embeddings=false")
    cli("convert", adapter, out, "--base", base, "--set=tie_word_embeddings=true").refused("cannot be true")
    assert cli("convert", adapter, out, "--base", base, "--set=tie_word_embeddings=false").code == 0
    streamconv.verify(adapter, out, base=base)


@pytest.mark.parametrize("factor", [1, 3])
def test_an_adapter_in_both_formats_must_be_one(cli, adapter, base, out, factor):
    tensors = load_tensors(adapter)
    torch_save(
        adapter / "adapter_model.bin",
        [(name, value.astype("f4") * factor) for name, value in tensors.items()],
    )
    outcome = cli("convert", adapter, out, "--base", base)
    assert (outcome.code, "two different sets" in outcome.err) == ((0, False) if factor == 1 else (1, True))


def test_new_tokens_that_only_the_trained_rows_show(tmp_path, out):
    base, rows = CASES / "ensure_weight_tying/base", np.arange(64, dtype="f4").reshape(2, 32)
    tensors = {"model.embed_tokens.token_adapter.trainable_tokens_delta": rows}
    streamconv.convert(
        adapter_of(tmp_path / "adapter", tensors, trainable_token_indices=[96, 97]), out, base=base
    )
    before, after = (load_tensors(folder)["model.embed_tokens.weight"] for folder in (base, out))
    assert np.array_equal(after, np.vstack([before, rows]))
    assert config_of(out)["tie_word_embeddings"] is True
