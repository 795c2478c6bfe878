"""What a result says of a small conversion, field by field."""

import pytest

import streamconv
from streamconv.conversion.trainers import TrainerFiles, advice_if_untrainable, describe_trainers, flag_value
from streamconv.families.llama import Llama
from tests.support import DATA, config_of, fill
from tests.support.checkpoints import SETTINGS, naive_conversion, random_params, save, save_folder

PARAMS = random_params(layers=1)


def test_a_checkpoint_in_numbers(tmp_path, out):
    score = {"score/kernel": PARAMS["lm_head/kernel"][:, :1]}
    source = save(tmp_path / "model", PARAMS | score)
    settings = SETTINGS | {"architectures": "LlamaForCausalLM"}
    found = streamconv.inspect(source, settings=settings)
    assert (found.layout, found.family, found.train_state, found.adapter) == (
        "streaming",
        "LLaMA",
        False,
        False,
    )
    assert (found.tensors, found.parameters, found.dtypes) == (13, 3584, {"bfloat16": 3584})
    assert (found.source_bytes, found.skipped) == (source.stat().st_size, {"score/kernel": 32})
    assert found.settings_to_check == [
        "num_attention_heads",
        "max_position_embeddings",
        "bos_token_id",
        "eos_token_id",
        "architectures",
        "rms_norm_eps",
        "rope_theta",
        "rope_scaling",
        "rope_layout",
    ]
    assert [note.partition(",")[0] for note in found.notes] == ["nothing gives this model's EOS token"]
    streamconv.convert(source, out, settings=settings)
    assert found.output_bytes == sum(path.stat().st_size for path in out.iterdir())
    assert config_of(out) == {
        "architectures": ["LlamaForCausalLM"],
        "attention_bias": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "head_dim": 4,
        "hidden_act": "silu",
        "hidden_size": 16,
        "intermediate_size": 24,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "model_type": "llama",
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_scaling": None,
        "rope_theta": 10_000,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.43.0",
        "use_cache": True,
        "vocab_size": 50,
    }


@pytest.mark.parametrize(
    ("stated", "labels"),
    [({"num_labels": 2}, {"0": "LABEL_0"}), ({"id2label": {"0": "good"}}, {"0": "good"})],
)
def test_a_reward_model_has_one_label(tmp_path, out, stated, labels):
    tensors = naive_conversion(PARAMS, 4)
    tensors["score.weight"] = tensors.pop("lm_head.weight")[:1]
    result = streamconv.convert(save_folder(tmp_path / "source", tensors, **stated), out)
    config = config_of(out)
    assert (config["id2label"], "num_labels" in config) == (labels, False)
    assert config.get("label2id") == ({"LABEL_0": 0} if "num_labels" in stated else None)
    assert [note.partition(",")[0] for note in result.notes] == ["without a padding token"]


def test_only_a_template_that_was_given_must_show_where_a_turn_ends(tmp_path, out):
    template = "{% for m in messages %}{{ m.content + unknown(m) }}<new>{% endfor %}"
    vocabulary = {"model": {"type": "WordLevel", "vocab": {f"t{id}": id for id in range(49)}}}
    vocabulary["added_tokens"] = [{"id": 49, "content": "<new>", "special": True}]
    source = save_folder(tmp_path / "source", naive_conversion(PARAMS, 4), eos_token_id=2)
    fill(source, {"tokenizer.json": vocabulary, "chat_template.jinja": template})
    with pytest.raises(streamconv.InputError, match="cannot tell which token ends"):
        streamconv.convert(source, out, tokenizer=source)
    assert streamconv.convert(source, out).settings["eos_token_id"].value == 2


def llama(**settings):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "architectures": ["LlamaForCausalLM"]}
    usual = {"rope_theta": 1e4, "rope_layout": "interleaved", "tie_word_embeddings": False}
    return Llama(**heads | usual | settings)


def trainers(model, folder=None, names=()):
    found = describe_trainers(model, TrainerFiles("params::model", "model.json", folder, names))
    return {flag_value(trainer): trainer for trainer in found}


@pytest.mark.parametrize(
    ("settings", "able", "problem"),
    [
        ({}, "easylm-2023 easylm-2024 lwm tulu antra-tess", None),
        ({"num_key_value_heads": 2}, "easylm-2024 tulu antra-tess", "it has no grouped-query attention"),
        ({"rope_theta": 5.0}, "lwm tulu antra-tess", "it always trains with rope_theta 10000, not 5"),
        ({"rope_layout": "half"}, "tulu", "it lacks the half rotary layout"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "", "it lacks this model's rope scaling"),
        ({"tie_word_embeddings": True}, "easylm-2023 lwm tulu", None),
    ],
)
def test_the_trainers_that_can_run_a_model(settings, able, problem):
    found = trainers(llama(**settings))
    assert [name for name, trainer in found.items() if not trainer.problem] == able.split()
    assert found["easylm-2023"].problem == problem
    assert len(advice_if_untrainable(llama(**settings), list(found.values()))) == (not able)


@pytest.mark.parametrize(
    ("trainer", "folder", "names", "flag", "advice"),
    [
        ("easylm-2023", "/hf", ["tokenizer.model"], "--tokenizer.vocab_file=/hf/tokenizer.model", None),
        ("easylm-2023", "gs://a", ["tokenizer.model"], "--tokenizer.vocab_file=gs://a/tokenizer.model", None),
        ("easylm-2023", "s3://a", ["tokenizer.model"], None, "the tokenizer's sentencepiece file"),
        ("easylm-2023", "/hf", ["tokenizer.json"], None, "Prefer another trainer"),
        ("easylm-2023", None, [], None, "the tokenizer's sentencepiece file"),
        ("lwm", "/hf", ["tokenizer.model", "tokenizer_config.json"], "--tokenizer=/hf", None),
        ("lwm", "/hf", ["tokenizer.model"], None, "Hugging Face folder"),
        ("tulu", "/hf", ["tokenizer.model", "tokenizer_config.json"], None, "must hold a tokenizer.json"),
        ("tulu", "hf://a/b", ["tokenizer.json", "tokenizer_config.json"], "--tokenizer=a/b", None),
    ],
)
def test_a_trainer_gets_the_tokenizer_only_if_it_can_open_it(trainer, folder, names, flag, advice):
    found = trainers(llama(), folder, names)[trainer]
    if flag:
        assert (found.flags[-1], found.advice) == (flag, None)
    else:
        assert found.advice.endswith(advice)


def test_the_note_on_a_preset_that_the_source_overrules(tmp_path):
    params = random_params(hidden=128, ffn=256, head_dim=32, kv=4)
    source = save(tmp_path / "model", params)
    fill(tmp_path, {"model.json": {"rms_norm_eps": 0.5, "rope_theta": 1e4, "eos_token_id": 2}})
    assert streamconv.inspect(source, preset="debug").notes == [
        "rms_norm_eps is taken from SOURCE and not from --preset debug; --set overrides both"
    ]


def test_an_adapter_alone(out):
    run = DATA / "lora_adapter/checkpoint_40"
    for base in (DATA / "lora_adapter/base", None):
        with pytest.raises(streamconv.UsageError, match="cannot change its base's vocab_size"):
            streamconv.convert(run, out, adapter=True, base=base, settings={"vocab_size": 300})
    notes = streamconv.convert(run, out, adapter=True, settings={"lora_alpha": 2.5}).notes
    assert [note.partition(",")[0] for note in notes] == [
        "an adapter holds no settings",
        "the adapter names no base",
    ]
    assert config_of(out, "adapter_config.json") == {
        "base_model_name_or_path": None,
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
        "lora_alpha": 2.5,
        "lora_dropout": 0,
        "peft_type": "LORA",
        "r": 4,
        "target_modules": ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"],
        "task_type": "CAUSAL_LM",
    }
