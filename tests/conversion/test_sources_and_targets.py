"""Each kind of source as a folder, as a checkpoint and as an adapter."""

import json
import shutil

import numpy as np
import pytest

import streamconv
from streamconv.settings.options import checked_location
from streamconv.storage import locations
from tests.support import CASES, DATA, arguments, config_of, contents, edit, fill, flax_logits, model_files
from tests.support.checkpoints import (
    FLAGS,
    assert_same_tensors,
    flip_bit,
    load,
    load_tensors,
    random_params,
    save,
    save_folder,
)

ADAPTER, BASE = DATA / "lora_adapter/checkpoint_40", DATA / "lora_adapter/base"
ONE_OF_EACH_KIND = ["train_state", "tied", "diff", "lora_adapter", "mistral_lora", "lwm_axis1", "lwm_vision"]
ONE_OF_EACH_KIND += ["tulu_half_rope", "tulu_reward", "gemma_llama_names", "olmo", "gptj"]


@pytest.mark.parametrize("fixture", ONE_OF_EACH_KIND)
def test_a_checkpoint_becomes_a_plain_checkpoint_of_the_same_model(cli, tmp_path, out, fixture):
    source, flags = arguments(fixture)
    stripped, base = tmp_path / "stripped", flags[flags.index("--base") :][:2] if "--base" in flags else ()
    assert cli("to-easylm", source, stripped, *flags).code == 0
    assert not any("scan_decoder" in name or "lora" in name or "opt_state" in name for name in load(stripped))
    assert cli("verify", source, stripped, *base).code == 0

    streamconv.convert(stripped, out)  # The JSON beside it gives the settings.
    flax = flax_logits(fixture)
    ours = streamconv.score(out, ids=flax["ids"][0], keep_logits=True).logits
    assert np.abs((ours[-1] if flax["logits"].ndim == 2 else ours) - flax["logits"][0]).max() < 1e-4

    content = bytearray(stripped.read_bytes())
    content[-1] ^= 0x80
    stripped.write_bytes(content)
    cli("verify", source, stripped, *base).refused("differs at")


def test_stripping_keeps_every_bit_and_a_cast_is_numpys(tmp_path):
    params = random_params(dtype="f4")
    moments = {f"opt_state/0/mu/params/{name}": value + 1 for name, value in params.items()}
    save(
        tmp_path / "run/streaming_train_state_9",
        {f"params/params/{k}": v for k, v in params.items()} | moments,
    )
    options = {"step": 9, "settings": {"head_dim": 4, "rms_norm_eps": 1e-5, "rope_theta": 1e4}}
    streamconv.to_easylm(tmp_path / "run", tmp_path / "kept", **options)
    assert_same_tensors(load(tmp_path / "kept"), params)
    streamconv.to_easylm(tmp_path / "kept", tmp_path / "cast", dtype="fp16")
    assert_same_tensors(load(tmp_path / "cast"), {name: value.astype("f2") for name, value in params.items()})


def test_the_json_beside_a_checkpoint_is_the_sources_own_word(cli, tmp_path, out):
    model = tmp_path / "model.easylm"
    streamconv.to_easylm(DATA / "reverse_gqa/hf", model)
    other = fill(tmp_path / "other", {"config.json": {"rope_theta": 7}})
    cli("convert", model, out, "--config", other).refused("10000 (model.easylm.json) or 7 (--config)")
    edit(tmp_path / "model.easylm.json", theta=5e6)
    cli("convert", model, out).refused(
        "gives rope_theta as 10000", "--set rope_theta=5000000 for the trainer's"
    )
    fill(tmp_path, {"model.easylm.json": '{"theta": 5e6,}'})
    cli("convert", model, out, *FLAGS).refused("model.easylm.json is not valid JSON", "mend it")
    fill(tmp_path, {"model.easylm.json": {"somebody": "else's"}})
    cli("convert", model, out).refused("nothing states")


def test_a_folder_becomes_a_folder_with_its_tokenizer_and_generation_config(cli, tmp_path, out):
    streamconv.convert(DATA / "sample", tmp_path / "made", tokenizer=DATA / "sample/tokenizer.model")
    source = save_folder(tmp_path / "hf", load_tensors(tmp_path / "made"), **config_of(tmp_path / "made"))
    for path in (tmp_path / "made").glob("tokenizer*"):
        shutil.copy(path, source)
    generation = {"temperature": 0.6, "bos_token_id": 1, "eos_token_id": [2, 7]}
    fill(source, {"generation_config.json": generation})
    assert not streamconv.convert(source, out).lacks_tokenizer
    assert config_of(out, "generation_config.json") == generation
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert_same_tensors(load_tensors(out), load_tensors(source))
    assert streamconv.verify(source, out).unchecked_settings == []

    streamconv.convert(DATA / "pytorch/reverse_tied", tmp_path / "from_bin")
    assert_same_tensors(load_tensors(tmp_path / "from_bin"), load_tensors(DATA / "reverse_tied/hf"))
    assert config_of(tmp_path / "from_bin")["tie_word_embeddings"] is True
    flip_bit(tmp_path / "from_bin", "model.norm.weight", (1,))
    cli("verify", DATA / "pytorch/reverse_tied", tmp_path / "from_bin").refused("differs at [1]")


def test_swapped_arguments(cli, run_folder, out):
    streamconv.convert(run_folder, out)
    before = contents(run_folder), contents(out)
    cli("convert", out, run_folder, "--overwrite").refused("holds the training run", "swapped")
    cli("convert", out, run_folder / "streaming_params", "--overwrite").refused("is a file")
    cli("convert", out, f"{out}/../out", "--overwrite", "--dtype=fp16").refused("are the same")
    cli("to-easylm", run_folder, run_folder / "streaming_params", "--overwrite").refused("destroy the input")
    assert (contents(run_folder), contents(out)) == before


def test_a_run_folder_that_also_holds_its_model(run_folder, tmp_path):
    streamconv.convert(run_folder, run_folder, dtype="fp32")
    assert streamconv.convert(run_folder, tmp_path / "again").dtype == "bfloat16"
    assert streamconv.to_easylm(run_folder, tmp_path / "imported").dtype == "float32"
    assert streamconv.verify(run_folder, tmp_path / "imported").source == str(run_folder)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--rope-layout=half", "only for a checkpoint"),
        ("--step=3", "no training run"),
        ("--set=lora_alpha=2", "no LoRA"),
    ],
)
def test_an_option_that_a_folder_has_no_use_for(cli, out, flag, message):
    cli("convert", DATA / "reverse_gqa/hf", out, flag).refused(message, code=2)


@pytest.mark.parametrize("case", ["head_only_tied", "fused_split", "tied_own_head"])
def test_a_folder_gives_the_checkpoint_of_its_plainly_saved_twin(cli, tmp_path, out, case):
    flags = ["--set=tie_word_embeddings=false"] if case == "tied_own_head" else []
    if flags:
        cli("to-easylm", CASES / case / "hf", out).refused("differs from them", flags[0].replace("=", " ", 1))
    assert cli("to-easylm", CASES / case / "hf", out, *flags).code == 0
    streamconv.to_easylm(CASES / case / "clean", tmp_path / "clean")
    assert out.read_bytes() == (tmp_path / "clean").read_bytes()
    assert cli("verify", CASES / case / "hf", out).code == 0


@pytest.mark.parametrize("saved", ["twice", "without the prefix"])
def test_a_tied_model_as_transformers_also_loads_it(tmp_path, out, saved):
    tensors = load_tensors(DATA / "reverse_tied/hf")
    if saved == "twice":
        changed = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    else:
        changed = {name.removeprefix("model."): value for name, value in tensors.items()}
    config = config_of(DATA / "reverse_tied/hf") | {"architectures": ["LlamaModel"]}
    streamconv.to_easylm(save_folder(tmp_path / "hf", changed, **config), out)
    assert out.read_bytes() == (DATA / "reverse_tied/model.easylm").read_bytes()
    streamconv.convert(tmp_path / "hf", tmp_path / "again")
    assert_same_tensors(load_tensors(tmp_path / "again"), tensors)
    streamconv.verify(tmp_path / "hf", out)


def test_a_folder_of_differences_is_added_to_its_base(tmp_path, out):
    diff, base = DATA / "diff/diff", DATA / "diff/base"
    settings = {"num_attention_heads": 4, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    streamconv.convert(diff, tmp_path / "delta", settings=settings, no_diff_check=True)
    streamconv.convert(diff, tmp_path / "wanted", settings=settings, base=base)
    streamconv.convert(tmp_path / "delta", out, base=base)
    assert model_files(out) == model_files(tmp_path / "wanted")


def test_an_adapter_needs_no_base_and_keeps_every_bit(cli, tmp_path, out):
    result = streamconv.convert(ADAPTER, out, adapter=True)
    assert result.files == ["adapter_config.json", "adapter_model.safetensors", "streamconv.json"]
    config = config_of(out, "adapter_config.json")
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (4, 12, 7)
    ours, theirs = load_tensors(out), load(ADAPTER / "streaming_params")
    assert len(ours) == len(theirs)
    for factor in ("lora_A", "lora_B"):
        found = ours[f"base_model.model.model.layers.1.mlp.down_proj.{factor}.weight"]
        assert found.tobytes() == theirs[f"transformer/h/1/feed_forward/w2/{factor}"].T.tobytes()
    streamconv.convert(ADAPTER, tmp_path / "with_base", adapter=True, base=BASE)
    assert model_files(tmp_path / "with_base") == model_files(out)

    assert streamconv.convert(ADAPTER, out, adapter=True).already_done
    assert cli("verify", ADAPTER, out).code == 0
    edit(out / "adapter_config.json", lora_alpha=4)
    cli("verify", ADAPTER, out).refused("4 for lora_alpha")


def test_what_cannot_be_an_adapter(cli, out):
    cli("convert", DATA / "gqa", out, "--adapter").refused("is for a LoRA run")
    cli("convert", ADAPTER, out, "--adapter", "--no-metadata", *FLAGS).refused("--config", "--base")
    cli("convert", ADAPTER, out, "--adapter", "--tokenizer", DATA / "sample").refused("--tokenizer", code=2)
    assert not out.exists()


def test_inspect_calls_an_adapter_an_adapter(cli):
    found = json.loads(cli("inspect", DATA / "lora_adapter", "--adapter", "--json").out)
    assert (found["adapter"], found["checkpoints"][0]["kind"], found["problem"]) == (True, "adapter", None)
    assert "a LoRA adapter" in cli("inspect", ADAPTER).out


@pytest.mark.parametrize(("source", "base"), [(ADAPTER, BASE), (DATA / "diff/diff", DATA / "diff/base")])
def test_a_base_in_another_layout_is_reordered(cli, tmp_path, out, source, base):
    settings = {"num_attention_heads": 4, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    streamconv.convert(source, tmp_path / "wanted", base=base, settings=settings)
    streamconv.convert(base, tmp_path / "hf", settings=settings)
    half = streamconv.to_easylm(tmp_path / "hf", tmp_path / "half", rope_layout="half").output
    flags = [] if source == ADAPTER else ["--set=rope_layout=interleaved"]  # The adapter's metadata says so.
    if flags:
        cli("convert", source, out, "--base", half).refused("nothing states that of SOURCE")
    assert cli("convert", source, out, "--base", half, *flags).code == 0
    assert_same_tensors(load_tensors(out), load_tensors(tmp_path / "wanted"))
    streamconv.verify(source, out, base=half)


def test_the_layout_of_a_checkpoint_is_never_just_relabelled(cli, run_folder, tmp_path, out):
    cli("to-easylm", run_folder, out, "--rope-layout=half").refused("does not reorder it")
    streamconv.convert(run_folder, out)
    half = streamconv.to_easylm(out, run_folder / "half.easylm", rope_layout="half").output
    cli("convert", half, tmp_path / "again", "--rope-layout=interleaved").refused("half.easylm.json")
    streamconv.convert(half, tmp_path / "again")  # The run's metadata beside it is not its own.
    assert_same_tensors(load_tensors(tmp_path / "again"), load_tensors(out))
    assert config_of(tmp_path / "again", "streamconv.json")["source"]["step"] is None


def test_a_place_in_a_bucket_has_one_name(cli, tmp_path):
    assert locations.is_same_file(*(checked_location(f"{scheme}://b/hf", "it") for scheme in ("GCS", "gs")))
    cli("convert", "s3://b/hf", "s3://b/hf/.", "--overwrite").refused("OUTPUT has . or ..", code=2)
    cli("convert", "params::s3://b/./hf", tmp_path / "hf").refused("params:: has . or ..", code=2)
    cli("to-easylm", DATA / "gqa", "hf://org/x").refused("a checkpoint to hf://org/x", code=2)


@pytest.mark.parametrize("name", ["metadata.pkl", "metadata_7.pkl"])
def test_the_metadata_beside_a_checkpoint_is_an_input_too(cli, tmp_path, name):
    run = tmp_path / "run"
    run.mkdir()
    (run / "streaming_params_7").write_bytes((DATA / "sample/streaming_params").read_bytes())
    (run / name).write_bytes((DATA / "sample/metadata.pkl").read_bytes())
    before = contents(run)
    cli("to-easylm", run / "streaming_params_7", run / name, "--overwrite").refused(name, "input")
    assert contents(run) == before
