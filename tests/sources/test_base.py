"""--base: the model that a source was trained from."""

import json
import pickle
import shutil

import numpy as np
import pytest

import streamconv
from streamconv import InputError
from tests.support import CASES, DATA, config_of, contents, edit, fill
from tests.support.checkpoints import assert_same_tensors, load, load_tensors, random_params, save

SAMPLE = DATA / "sample"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


@pytest.fixture
def base(tmp_path):
    folder = tmp_path / "base"
    streamconv.convert(SAMPLE, folder, tokenizer=SAMPLE / "tokenizer.model", settings=SAMPLING)
    edit(folder / "config.json", model_type="mistral", architectures=None, sliding_window=64, Own_key=3)
    return folder


def train(base, run):
    """As a trainer would, on texts as long as the imported context."""
    imported = streamconv.to_easylm(base, run.parent / "base.easylm")
    rng = np.random.default_rng(0)
    params = {
        name: (value.astype("f4") + rng.normal(0, 0.1, value.shape) * value.astype("f4").std()).astype("f4")
        for name, value in load(run.parent / "base.easylm").items()
    }
    save(run / "streaming_params", params)
    config = json.loads(open(imported.config).read()) | {"model_type": "llama"}  # noqa: SIM115
    (run / "metadata.pkl").write_bytes(pickle.dumps({"step": 5, "llama_config": config}))
    return run


def test_everything_but_the_weights_comes_along(base, tmp_path, out):
    run = train(base, tmp_path / "run")
    streamconv.convert(run, tmp_path / "alone")
    streamconv.convert(run, out, base=base)
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "alone"))
    config = config_of(out)
    assert (config["model_type"], config["sliding_window"], config["Own_key"]) == ("mistral", 64, 3)
    assert (config["max_position_embeddings"], config_of(tmp_path / "alone")["max_position_embeddings"]) == (
        256,
        64,
    )
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"):
        assert contents(out)[name] == contents(base)[name], name
    assert streamconv.verify(run, out, base=base).unchecked_settings == []
    assert "max_position_embeddings" in streamconv.verify(run, out).unchecked_settings


def test_config_and_tokenizer_take_the_bases_place(base, tmp_path, out):
    run, other = train(base, tmp_path / "run"), shutil.copytree(base, tmp_path / "other")
    edit(other / "generation_config.json", temperature=0.1)
    edit(other / "tokenizer_config.json", chat_template="{{ messages }}")
    streamconv.convert(run, out, base=base, config=other)
    assert config_of(out, "generation_config.json")["temperature"] == 0.1
    assert "chat_template" not in config_of(out, "tokenizer_config.json")
    streamconv.convert(run, out, base=base, tokenizer=other, overwrite=True)
    assert config_of(out, "generation_config.json")["temperature"] == 0.6
    assert "chat_template" in config_of(out, "tokenizer_config.json")


def test_a_model_that_does_not_descend_from_it_is_refused(cli, base, tmp_path, out):
    params = random_params(vocab=448, hidden=80, ffn=216, layers=3, heads=4, kv=4, head_dim=20)
    stranger = save(tmp_path / "stranger", params)
    cli("convert", stranger, out, "--base", base).refused("not trained from", "--config")
    cli("convert", DATA / "gqa", out, "--base", base).refused("shapes differ", "--config")
    assert cli("convert", stranger, out, "--config", base).code == 0


@pytest.mark.parametrize("fixture", ["gemma", "olmo", "gptj", "lwm_axis1", "tulu_half_rope"])
@pytest.mark.parametrize("flags", [[], ["--no-diff-check"]])
def test_a_whole_model_never_has_its_base_added(cli, tmp_path, out, fixture, flags):
    streamconv.convert(DATA / fixture, tmp_path / "base")
    assert cli("convert", DATA / fixture, out, "--base", tmp_path / "base", *flags).code == 0
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "base"))


def test_an_earlier_run_is_a_base_with_its_metadata(tmp_path, out):
    bare = shutil.copy(DATA / "gqa/streaming_params", tmp_path / "bare")
    settings = streamconv.convert(bare, out, base=DATA / "gqa").settings
    assert settings["rms_norm_eps"].origin == "--base: metadata.pkl"


def test_the_base_is_never_overwritten(base, tmp_path):
    with pytest.raises(InputError, match="would destroy the input"):
        streamconv.convert(train(base, tmp_path / "run"), base, base=base, overwrite=True)


def test_a_folder_of_differences_needs_its_base(cli, out):
    for command in ("convert", "to-easylm"):
        cli(command, CASES / "delta_with_added_row/delta", out).refused("weight diff", "--base")


def test_an_adapter_names_its_base(tmp_path, out):
    run, folder = DATA / "lora_adapter/checkpoint_40", tmp_path / "base"
    streamconv.convert(run, folder, base=DATA / "lora_adapter/base")
    cached = shutil.copytree(folder, tmp_path / "models--org--name/snapshots/0abc")
    for options, named in (
        ({"base": folder}, (str(folder), None)),
        ({"config": folder}, (str(folder), None)),
        ({"base": cached}, ("org/name", "0abc")),
        ({}, (None, None)),
    ):
        notes = streamconv.convert(run, out, adapter=True, overwrite=True, **options).notes
        config = config_of(out, "adapter_config.json")
        assert (config["base_model_name_or_path"], config.get("revision")) == named
        assert any("names no base" in note for note in notes) == (not options)
        streamconv.verify(run, out)


def test_a_base_whose_own_context_is_in_doubt_leaves_the_sources(base, tmp_path, out):
    for name in ("base.easylm", "tuned.easylm"):
        streamconv.to_easylm(base, tmp_path / name)
    edit(tmp_path / "base.easylm.json", max_sequence_length=128)
    streamconv.convert(tmp_path / "tuned.easylm", out, base=tmp_path / "base.easylm")
    assert config_of(out)["max_position_embeddings"] == 64


def test_no_metadata_is_not_offered_against_a_checkpoints_json(cli, base, tmp_path, out):
    streamconv.to_easylm(base, tmp_path / "model")
    edit(tmp_path / "model.json", model_type="qwen2")
    outcome = cli("convert", tmp_path / "model", out)
    outcome.refused("qwen2")
    assert "--no-metadata" not in outcome.err


@pytest.mark.parametrize(
    ("named", "given", "is_asked"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M", True),
        ("google/gemma-2b", "models--other--Gemma-2B-it/snapshots/0abc", True),
        ("/models/Llama-2-7b-chat-hf/", "Llama-2-7b-hf", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m-instruct", False),
        ("unsloth/SmolLM2-135M-Instruct-bnb-4bit", "SmolLM2-135M-Instruct", False),
        ("org/SmolLM2-135M-Instruct", "local", False),
        ("org/little", "ltle", False),
    ],
)
def test_a_base_that_is_the_sibling_of_an_adapters(cli, tmp_path, out, named, given, is_asked):
    adapter = shutil.copytree(
        CASES / "weights_beside_adapter/adapter", tmp_path / "adapter", ignore=shutil.ignore_patterns("*.bin")
    )
    edit(adapter / "adapter_config.json", base_model_name_or_path=named)
    flags = [adapter, out, "--base", shutil.copytree(CASES / "weights_beside_adapter/base", tmp_path / given)]
    if is_asked:
        cli("convert", *flags).refused(named, "--ignore-key base_model_name_or_path")
    assert cli("convert", *flags, *["--ignore-key=base_model_name_or_path"] * is_asked).code == 0
    assert ("its sibling" in cli("verify", *flags).out) == is_asked


@pytest.mark.parametrize("named", ["org/base-instruct", "/models/base-chat/tokenizer.model"])
def test_a_base_that_is_the_sibling_of_a_runs_tokenizer(cli, base, tmp_path, out, named):
    metadata = train(base, tmp_path / "run") / "metadata.pkl"
    metadata.write_bytes(
        pickle.dumps(pickle.loads(metadata.read_bytes()) | {"variant": {"tokenizer": named}})
    )
    cli("convert", metadata.parent, out, "--base", base).refused(named, "--tokenizer")
    assert cli("convert", metadata.parent, out, "--base", base, "--tokenizer", base).code == 0


def test_licences_go_along_and_never_replace_one(base, tmp_path, out):
    terms = {"LICENSE.txt": b"base", "USE_POLICY.md": b"\xef\xbb\xbfpolicy\r\n", "Notice": b"notice"}
    run = fill(
        train(fill(base, terms | {"licensed_data.json": b"no"}), tmp_path / "run"), {"LICENCE": b"own"}
    )
    assert "USE_POLICY.md" in streamconv.convert(run, fill(out, {"NOTICE": b"mine"}), base=base).files
    found = {name: data for name, data in contents(out).items() if name[0] in "lLNU"}
    assert found == {"LICENCE": b"own", "USE_POLICY.md": terms["USE_POLICY.md"], "NOTICE": b"mine"}
    fill(out, {"LICENCE": b"edited"})
    assert streamconv.convert(run, out, base=base, overwrite=True).already_done
    (out / "USE_POLICY.md").unlink()
    streamconv.verify(run, out, base=base)
    streamconv.convert(base, tmp_path / "copy")
    assert terms.items() <= contents(tmp_path / "copy").items()


def test_what_counts_as_a_licence(base, out):
    terms = [
        "MODEL_LICENSE.md",
        "COPYING",
        "LICENSE.llama",
        "ACCEPTABLE_USE_POLICY.txt",
        "GEMMA_TERMS_OF_USE.md",
    ]
    others = ["license.py", "licensed.txt", "._LICENSE", "README.md"]
    streamconv.convert(fill(base, dict.fromkeys(terms + others, "text")), out)
    assert contents(out).keys() & {*terms, *others} == set(terms)
