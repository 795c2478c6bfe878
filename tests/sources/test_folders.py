"""Which files of a folder are read, and what is said of the inputs that do not go together."""

import pickle

import numpy as np
import pytest

import streamconv
from streamconv import InputError, UsageError
from streamconv.conversion.laying_out import Format, Target
from streamconv.conversion.settle import settle
from streamconv.settings.options import CheckedOptions
from streamconv.sources.checkpoint_file import read_checkpoint
from streamconv.sources.combining import combine
from streamconv.sources.finding import open_source, without_prefix
from streamconv.sources.inputs import open_inputs
from tests.support import fill
from tests.support.checkpoints import naive_conversion, random_params, save, save_folder
from tests.support.folders import meta_folder, model_folder, refusal
from tests.support.meta import random_model, torch_save, write_meta
from tests.support.parsers import BUDGET

PARAMS = random_params(layers=1)
TENSORS = naive_conversion(PARAMS, head_dim=4)
ONE = np.ones(1, "f4")


@pytest.mark.parametrize("places", [None, {"a": 1}, {"a": "../file"}, {"a": "file\n"}])
def test_an_index_names_files_in_its_own_folder(tmp_path, places):
    fill(tmp_path, {"model.safetensors.index.json": {"weight_map": places}})
    assert "has no weight_map" in refusal(model_folder, tmp_path)


def test_a_damaged_flax_file(tmp_path):
    assert "is empty" in refusal(model_folder, fill(tmp_path, {"flax_model.msgpack": b""}))


@pytest.mark.parametrize(
    ("name", "differs"), [("a.weight", True), ("a.bias", True), ("a.inv_freq", False), ("b.0.weight", False)]
)
def test_only_weights_tell_two_formats_apart(tmp_path, name, differs):
    save_folder(tmp_path, dict.fromkeys(["model.a.weight", "model.a.bias", "model.a.inv_freq"], ONE))
    torch_save(tmp_path / "pytorch_model.bin", [(name, 2 * ONE)])
    if differs:
        assert f"they differ in {name}." in refusal(model_folder, tmp_path)
    else:
        assert model_folder(str(tmp_path), BUDGET).layout == "safetensors"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 0}, "must give dim as a whole number above 0"),
        ({"dim": 32.0}, "must give dim as a whole number above 0"),
        ({"dim": 64}, "does not describe"),
        ({"head_dim": 12}, "does not describe"),
        ({"head_dim": 136}, "does not describe"),
        ({"head_dim": 128}, "call for 16 files"),
    ],
)
def test_params_that_do_not_fit_the_parts(tmp_path, change, message):
    tensors, params = random_model(layers=1)
    assert message in refusal(meta_folder, write_meta(tmp_path, tensors, {"model": params | change}, 1))


def test_parts_without_metas_names(tmp_path):
    write_meta(tmp_path, {"norm.weight": ONE}, {}, 1)
    assert "wq.weight is absent, where a matrix" in refusal(meta_folder, tmp_path)


def test_the_prefixes_of_a_trainers_flag():
    for prefix in ("params", "trainstate_params", "trainstate", "flax_params", "FLAX"):
        assert without_prefix(f"{prefix}::/run") == "/run"
    with pytest.raises(InputError, match="lacks the path"):
        without_prefix("params::")


def test_the_first_llama_folders_name_no_family(tmp_path):
    found = streamconv.inspect(save_folder(tmp_path, TENSORS, model_type=None))
    assert (found.family, found.problem) == ("LLaMA", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": "metadata.pkl"}, "--metadata describes a checkpoint"),
        ({"step": 1}, "is no training run"),
        ({"rope_layout": "half"}, "a choice only for a checkpoint"),
        ({"settings": {"rope_layout": "half"}}, "a choice only for a checkpoint"),
        ({"settings": {"lora_alpha": 1}}, "holds no LoRA tensors"),
        ({"settings": {"model_type": "other"}}, "one of llama, mistral, gemma, olmo, gptj"),
        ({"chat_template": "file"}, "needs a tokenizer"),
    ],
)
def test_options_that_a_folder_has_no_use_for(tmp_path, out, options, message):
    with pytest.raises(UsageError, match=message):
        streamconv.convert(save_folder(tmp_path / "source", TENSORS), out, **options)


def test_files_beside_the_source_that_cannot_be_used(tmp_path, out):
    source, base = save_folder(tmp_path / "source", TENSORS), save(tmp_path / "base", PARAMS)
    base.write_bytes(base.read_bytes()[:-1])
    with pytest.raises(InputError, match="base is cut short"):
        streamconv.convert(source, out, base=base)
    with pytest.raises(InputError, match="has an eos_token_id that is not a number"):
        streamconv.convert(fill(source, {"generation_config.json": {"eos_token_id": "end"}}), out)


def test_a_tokenizer_answers_the_question_about_a_sibling(tmp_path):
    metadata = pickle.dumps({"variant": {"tokenizer": "org/model-chat"}})
    source = save(fill(tmp_path, {"metadata.pkl": metadata}) / "streaming_params", PARAMS)
    (question,) = read_checkpoint(str(source), CheckedOptions(base="/models/model"), BUDGET).questions
    assert question.flag == "--tokenizer PATH"


def test_the_generation_config_is_an_input_of_a_folder(tmp_path):
    config = fill(tmp_path / "config", {"config.json": {}, "generation_config.json": {"top_k": 5}})
    options = CheckedOptions(config=str(config))
    source = open_source(str(save_folder(tmp_path / "source", TENSORS)), options, BUDGET)
    inputs = open_inputs(source, options, BUDGET)
    conversion = settle(inputs, combine(inputs), Target(Format.FOLDER, ""))
    assert str(config / "generation_config.json") in conversion.input_files


def test_an_adapter_beside_whole_weights_is_meant_only_with_a_base(tmp_path):
    save_folder(tmp_path, TENSORS)
    weights = (tmp_path / "model.safetensors").read_bytes()
    fill(tmp_path, {"adapter_config.json": {"peft_type": "LORA"}, "adapter_model.safetensors": weights})
    for base, layout in {None: "safetensors", "/base": "peft"}.items():
        assert open_source(str(tmp_path), CheckedOptions(base=base), BUDGET).layout == layout


def test_the_config_beside_a_flax_file_is_one_of_its_files(tmp_path):
    path = save(fill(tmp_path, {"config.json": {}}) / "flax_model.msgpack", PARAMS, plain=True)
    assert open_source(str(path), CheckedOptions(), BUDGET).small_files == (str(tmp_path / "config.json"),)
