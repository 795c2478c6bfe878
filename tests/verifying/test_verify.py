"""What `verify` catches, and what it says that it could not check."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import streamconv
from streamconv import MismatchError
from streamconv.engine import kernels
from tests.support import CASES, DATA, config_of, edit, expected, fill
from tests.support.checkpoints import SETTINGS, flip_bit, load_tensors, random_params, save, save_folder

SAMPLE = DATA / "sample"
TEXT = expected("sample")["text"]


@pytest.fixture
def converted(out):
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE / "tokenizer.model")
    return out


@pytest.mark.parametrize("dtype", ["keep", "fp16"])
@pytest.mark.parametrize(
    ("name", "position"),
    [
        ("model.layers.0.self_attn.q_proj.weight", (31, 79)),
        ("model.layers.1.self_attn.k_proj.weight", (2, 0)),
        ("model.layers.2.mlp.down_proj.weight", (79, 215)),
        ("model.layers.2.input_layernorm.weight", (5,)),
        ("model.embed_tokens.weight", (447, 3)),
        ("lm_head.weight", (0, 0)),
    ],
)
def test_a_flipped_bit(cli, out, dtype, name, position):
    streamconv.convert(SAMPLE, out, dtype=dtype)
    assert json.loads(cli("verify", SAMPLE, out, "--json").out)["dtype"].startswith(
        "b" if dtype == "keep" else "f"
    )
    flip_bit(out, name, position)
    cli("verify", SAMPLE, out).refused(f"{name} differs at {list(position)}")


def test_the_first_of_several_differences_is_named(converted):
    for position in [(9, 1), (4, 70), (4, 75)]:
        flip_bit(converted, "lm_head.weight", position)
    with pytest.raises(MismatchError) as mismatch:
        streamconv.verify(SAMPLE, converted)
    assert (mismatch.value.tensor, mismatch.value.position) == ("lm_head.weight", (4, 70))


def test_swapped_shards(cli, converted):
    first, second, *_ = sorted(converted.glob("*.safetensors"))
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    cli("verify", SAMPLE, converted).refused(f"{first.name} lacks model.layers.0.")
    first.write_bytes(contents[0][:4096] + contents[1][4096:])  # Now only the data is swapped.
    second.write_bytes(contents[1][:4096] + contents[0][4096:])
    cli("verify", SAMPLE, converted).refused("model.layers.0.", "differs at [0, 0]")


def test_a_converter_that_forgets_the_reorder(cli, out, monkeypatch):
    monkeypatch.setattr(kernels, "rotary_places", lambda count, *_: np.arange(count))
    streamconv.convert(SAMPLE, out)
    cli("verify", SAMPLE, out).refused("model.layers.0.self_attn.k_proj.weight differs at [1, 0]")


def test_a_converter_that_truncates_in_place_of_rounding(cli, tmp_path, out, monkeypatch):
    monkeypatch.setattr(kernels, "cast", lambda bits, *rest: np.copyto(rest[-1], bits >> 16))
    source = save(tmp_path / "model", random_params(dtype="f4"))
    streamconv.convert(source, out, dtype="bf16", settings=SETTINGS)
    cli("verify", source, out).refused("differs at")


LAST = "model-00004-of-00004.safetensors"
DAMAGE = {
    "model.safetensors is not a safetensors file": lambda folder: (folder / "model.safetensors").write_text(
        "old"
    ),
    "stale model-00001-of-00002": lambda folder: (folder / "model-00001-of-00002.safetensors").touch(),
    f"is missing {LAST}": lambda folder: (folder / LAST).unlink(),
    f"{LAST} is cut short": lambda folder: os.truncate(folder / LAST, 100_000),
    "do not fill it exactly": lambda folder: os.truncate(folder / LAST, 10**6),
    "500000.0 for rope_theta": lambda folder: edit(folder / "config.json", rope_theta=5e5),
    "256.0 for max_position": lambda folder: edit(folder / "config.json", max_position_embeddings=256.0),
    "in rope_parameters": lambda folder: edit(folder / "config.json", rope_parameters={}),
    "7 for eos_token_id": lambda folder: edit(folder / "generation_config.json", eos_token_id=7),
    "has {} for metadata": lambda folder: edit(folder / "model.safetensors.index.json", metadata={}),
    "adapter_config.json": lambda folder: fill(folder, {"adapter_config.json": {}}),
    "tokenizer.json has changed": lambda folder: edit(folder / "tokenizer.json", normalizer=None),
    "gained chat_template.jinja": lambda folder: fill(folder, {"chat_template.jinja": "x"}),
    "gained additional_chat_templates/default.jinja": lambda folder: fill(
        folder, {"additional_chat_templates/default.jinja": "x"}
    ),
    "not have the fields of a record": lambda folder: edit(folder / "streamconv.json", settings=3),
    "from a later streamconv": lambda folder: edit(folder / "streamconv.json", format_version=2),
    "config.json is empty": lambda folder: os.truncate(folder / "config.json", 0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_to_the_folder(converted, message):
    DAMAGE[message](converted)
    with pytest.raises(MismatchError, match=re.escape(message)):
        streamconv.verify(SAMPLE, converted)


def test_a_stated_dtype_and_tokenizer_are_checked(cli, converted):
    cli("verify", SAMPLE, converted, "--dtype", "fp16").refused("is bfloat16", "where float16")
    edit(converted / "tokenizer_config.json", add_bos_token=False)
    cli("verify", SAMPLE, converted, "--tokenizer", SAMPLE / "tokenizer.model").refused(
        "tokenizer_config.json"
    )


def test_a_wrong_head_count_is_caught_even_when_taken_from_the_config(cli, tmp_path, out):
    source = save(tmp_path / "model", random_params(head_dim=8))
    streamconv.convert(source, out, settings=SETTINGS)
    (out / "streamconv.json").unlink()
    edit(out / "config.json", num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    cli("verify", source, out).refused("q_proj.weight differs")


def test_changes_that_cancel_in_a_plain_sum(converted):
    path = converted / "model-00001-of-00004.safetensors"
    content = bytearray(path.read_bytes())
    content[5000:5004] = content[5002:5004] + content[5000:5002]
    path.write_bytes(content)
    with pytest.raises(MismatchError, match="differs at"):
        streamconv.verify(SAMPLE, converted)


def test_the_record_answers_what_was_typed_and_a_new_answer_is_compared(cli, out):
    source = DATA / "theta_conflict"
    streamconv.convert(source, out, settings={"rope_theta": 10_000, "rms_norm_eps": 0.1}, dtype="fp16")
    assert streamconv.verify(source, out).unchecked_settings == ["rms_norm_eps", "rope_theta"]
    cli("verify", source, out, "--set=rope_theta=500000").refused("10000.0 for rope_theta")


@pytest.fixture
def unrecorded(converted):
    (converted / "streamconv.json").unlink()
    return converted


def test_a_wider_folder_must_hold_the_very_values_of_its_source(cli, tmp_path, out):
    streamconv.convert(SAMPLE, out, dtype="fp32")
    nudged = {name: value * np.float32(1.001) for name, value in load_tensors(out).items()}
    folder = save_folder(tmp_path / "nudged", nudged, **config_of(out))
    for flags in ([], ["--dtype=fp32"]):
        cli("verify", SAMPLE, folder, *flags).refused("differs at")
    assert streamconv.verify(folder, SAMPLE / "streaming_params").dtype == "bfloat16"  # That is a true cast.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 4}, "4 for sliding_window"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "for rope_scaling"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForCausalLM is expected"),
    ],
)
def test_a_config_that_computes_something_else_without_a_record(cli, unrecorded, change, message):
    edit(unrecorded / "config.json", **change)
    cli("verify", SAMPLE, unrecorded).refused(message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokenizer_config.json", {"eos_token": "<unk>"}, "another EOS token"),
        ("tokenizer_config.json", {"chat_template": "</s>"}, "another chat template"),
        ("config.json", {"eos_token_id": 7}, "7 for eos_token_id"),
        ("generation_config.json", {"eos_token_id": 7}, "generation_config.json has 7"),
    ],
)
def test_a_given_tokenizer_is_compared_without_a_record(cli, unrecorded, name, change, message):
    flags = [SAMPLE, unrecorded, "--tokenizer", SAMPLE / "tokenizer.model"]
    assert "the tokenizer's vocabulary" in cli("verify", *flags).out
    edit(unrecorded / name, **change)
    cli("verify", *flags).refused(message)


def test_a_file_that_the_given_tokenizer_lacks_is_named_as_not_compared(cli, unrecorded, tmp_path):
    names = ("tokenizer.json", "tokenizer_config.json")
    given = fill(tmp_path / "given", {name: (unrecorded / name).read_bytes() for name in names})
    told = cli("verify", SAMPLE, unrecorded, "--tokenizer", given).out
    assert "Not compared: the tokenizer's tokenizer.model" in told
    edit(unrecorded / "tokenizer.json", normalizer=None)
    cli("verify", SAMPLE, unrecorded, "--tokenizer", given).refused("tokenizer.json is not the one")


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(("key", "stated"), [("max_position_embeddings", 256), ("eos_token_id", 2)])
def test_a_contradiction_shows_both_values_and_the_flag_that_accepts_it(cli, out, is_recorded, key, stated):
    streamconv.convert(SAMPLE, out)
    if not is_recorded:
        (out / "streamconv.json").unlink()
    for name in ("config.json", "generation_config.json"):
        if key in config_of(out, name):
            edit(out / name, **{key: 7})
    cli("verify", SAMPLE, out).refused(
        f"OUTPUT's config.json has 7 for {key}", f"SOURCE (metadata.pkl) gives {stated}", f"--set {key}=7"
    )
    assert cli("verify", SAMPLE, out, f"--set={key}=7").code == 0


def test_only_what_the_source_leaves_open_is_taken_on_trust(unrecorded):
    assert streamconv.verify(SAMPLE, unrecorded).unchecked_settings == []
    result = streamconv.verify(SAMPLE, unrecorded, no_metadata=True)
    assert {"max_position_embeddings", "rms_norm_eps", "eos_token_id"} < set(result.unchecked_settings)
    assert result.unchecked_files == ["the tokenizer; give --tokenizer to compare it"]


def test_a_wrong_theta_in_a_checkpoints_json_fails_whatever_other_keys_it_has(cli, tmp_path, out):
    streamconv.to_easylm(DATA / "reverse_gqa/hf", out)
    config = config_of(tmp_path, "out.json") | {"rope_theta": 7, "theta": 7}
    for removed in ("architectures", "streamconv", "max_sequence_length"):
        del config[removed]
        fill(tmp_path, {"out.json": config})
        cli("verify", DATA / "reverse_gqa/hf", out).refused("out.json has 7.0 for rope_theta")


def test_step_0_is_a_step(run_folder, tmp_path, out):
    (run_folder / "streaming_params").rename(run_folder / "streaming_params_0")
    streamconv.convert(DATA / "tied", tmp_path / "other")
    for path in (tmp_path / "other").iterdir():
        path.rename(run_folder / path.name)
    streamconv.to_easylm(run_folder, out, step=0)
    assert streamconv.verify(run_folder, out).source.endswith("streaming_params_0")


def test_a_base_that_the_sums_cannot_confirm_is_mentioned(tmp_path, out):
    base = random_params(dtype="f4")
    changes = random_params(1, dtype="f4")
    diff = save(tmp_path / "diff", {name: (base[name] + changes[name] / 100) - base[name] for name in base})
    streamconv.convert(diff, out, base=save(tmp_path / "base", base), settings=SETTINGS)
    assert (
        "whether --base is the model"
        in streamconv.verify(diff, out, base=tmp_path / "base").unchecked_files[0]
    )
    with pytest.raises(streamconv.InputError, match="on top of base; give that with --base"):
        streamconv.verify(diff, out)


def test_a_tokenizer_that_a_second_convert_added_is_in_the_record(cli, out):
    streamconv.convert(SAMPLE, out)
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE / "tokenizer.model")
    (out / "tokenizer.json").write_text("garbage")
    cli("verify", SAMPLE, out).refused("tokenizer.json has changed")


def test_the_name_of_a_metadata_file_means_nothing(run_folder, out):
    metadata = (run_folder / "metadata.pkl").rename(run_folder / "default.pkl")
    streamconv.convert(run_folder, out, metadata=metadata)
    assert "rms_norm_eps" in streamconv.verify(run_folder, out).unchecked_settings


def test_the_record_stands_in_for_a_tokenizer_that_replaced_the_sources(converted, tmp_path):
    template = (
        fill(tmp_path, {"chat.jinja": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"})
        / "chat.jinja"
    )
    streamconv.convert(converted, tmp_path / "chat", chat_template=template)
    assert streamconv.verify(converted, tmp_path / "chat").unchecked_files == []


def test_the_record_stands_in_for_a_config_that_replaced_the_bases(tmp_path, out):
    adapter, base, config = DATA / "lora_adapter/checkpoint_40", tmp_path / "base", tmp_path / "config"
    streamconv.convert(DATA / "lora_adapter/base", base, metadata=adapter / "metadata.pkl")
    fill(
        config, {"config.json": config_of(base) | {"eos_token_id": 5}, "generation_config.json": {"top_k": 5}}
    )
    edit(base / "generation_config.json", top_k=9)
    streamconv.convert(adapter, out, base=base, config=config)
    assert "eos_token_id" in streamconv.verify(adapter, out, base=base).unchecked_settings


@pytest.mark.parametrize(
    ("fixture", "change", "message"),
    [
        ("olmo", {"rms_norm_eps": 0.5}, "rms_norm_eps"),
        ("tied", {"use_hf_rotary_emb": True}, '"half" for rope_layout'),
        ("tied", {"scan_layers": True}, "scan_layers"),
    ],
)
def test_the_keys_that_only_trainers_read_are_compared(cli, tmp_path, out, fixture, change, message):
    streamconv.to_easylm(DATA / fixture, out)
    edit(tmp_path / "out.json", **change)
    cli("verify", DATA / fixture, out).refused(message)


def test_shards_that_were_merged_under_their_record(cli, converted, tmp_path):
    merged = save_folder(tmp_path / "merged", load_tensors(converted)) / "model.safetensors"
    merged.rename(converted / "model.safetensors")
    cli("verify", SAMPLE, converted).refused("stale")


@pytest.mark.parametrize(
    ("fixture", "change", "message"),
    [("gemma", {"hidden_act": "relu"}, "hidden_act"), ("tulu_reward", {"id2label": None}, "one label")],
)
def test_keys_of_one_kind_of_model_are_compared_without_a_record(cli, out, fixture, change, message):
    streamconv.convert(DATA / fixture, out)
    (out / "streamconv.json").unlink()
    assert cli("verify", DATA / fixture, out).code == 0
    edit(out / "config.json", **change)
    cli("verify", DATA / fixture, out).refused(message)


def test_a_tokenizer_with_padding_matches_a_config_without_it(out):
    streamconv.convert(DATA / "gqa", out, tokenizer=CASES / "pad_token")
    (out / "streamconv.json").unlink()
    assert streamconv.verify(DATA / "gqa", out, tokenizer=CASES / "pad_token").unchecked_settings == []


def test_a_checkpoint_without_its_json_has_no_settings_to_compare(cli):
    assert (
        "Not compared: the settings"
        in cli("verify", DATA / "reverse_gqa/hf", DATA / "reverse_gqa/model.easylm").out
    )


def test_a_template_that_source_has_changed_since_is_a_mismatch(cli, tmp_path, out):
    streamconv.convert(DATA / "sample", tmp_path / "hf", tokenizer=DATA / "sample")
    streamconv.convert(tmp_path / "hf", out)
    (tmp_path / "hf/chat_template.jinja").write_text("{{ messages }}")
    cli("verify", tmp_path / "hf", out).refused("another chat template")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file["model"]["vocab"].update(t4500=4501, t4501=4500), "another vocabulary"),
        (
            lambda file: file["added_tokens"].append({"id": 5000, "content": "<new>"}),
            "another set of added tokens",
        ),
    ],
)
def test_all_of_a_tokenizer_is_compared(cli, tmp_path, out, change, message):
    source = save(tmp_path / "model", random_params(vocab=5008))
    file = {"added_tokens": [], "model": {"type": "WordLevel", "vocab": {f"t{id}": id for id in range(5000)}}}
    given = fill(tmp_path / "given", {"tokenizer.json": file})
    streamconv.convert(source, out, settings=SETTINGS, tokenizer=given)
    change(file)
    cli("verify", source, out, "--tokenizer", fill(given, {"tokenizer.json": file})).refused(message)


def test_nan_in_a_config_is_no_difference(tmp_path, out):
    source = shutil.copytree(DATA / "reverse_gqa/hf", tmp_path / "hf")
    edit(source / "config.json", best_loss=float("nan"))
    fill(source, {"generation_config.json": {"length_penalty": float("nan")}})
    assert "NaN" not in str(streamconv.convert(source, out).notes)
    assert streamconv.verify(source, out).unchecked_files == []
