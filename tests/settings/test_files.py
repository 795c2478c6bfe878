"""The facts that config.json, params.json and metadata.pkl each give."""

import pickle

import pytest

from streamconv import InputError
from streamconv.families.llama import Llama
from streamconv.families.mistral import Mistral
from streamconv.settings.facts import Doubt, Fact, Rank
from streamconv.settings.hf_config import Config, as_flax_ran_it, read_config
from streamconv.settings.meta_params import MetaParams
from streamconv.settings.metadata import Metadata, parse_metadata
from tests.support.parsers import BUDGET, MemoryFile

CONTEXT = "max_position_embeddings"


def plain(value):
    """A doubt as the tuple of its candidates."""
    return tuple(candidate for candidate, _ in value.candidates) if isinstance(value, Doubt) else value


def stated(reader, family=Llama, **options):
    return {fact.key: plain(fact.value) for fact in reversed(reader.facts(family, **options))}


def of_params(**keys):
    return stated(MetaParams("file", "file", keys), Mistral if "hidden_dim" in keys else Llama)


def test_each_key_of_params_json():
    keys = {"dim": 64, "hidden_dim": 96, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16}
    assert of_params(**keys, norm_eps=0.5, rope_theta=50, sliding_window=7, max_seq_len=9) == {
        "model_type": "mistral",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 0.5,
        "rope_theta": 50,
        "rope_scaling": None,
        "sliding_window": 7,
        CONTEXT: 9,
    }
    others = of_params(hidden_dim=96, _sliding_window=7, max_position_embeddings=9)
    assert (others["sliding_window"], others[CONTEXT], others["rope_theta"]) == (7, 9, 10_000)
    silent = of_params(hidden_dim=96, rope_theta=None)
    assert (silent["sliding_window"], silent["rope_theta"]) == (None, (1e6, 1e4))


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({"dim": 4096, "norm_eps": 1e-6}, ()),
        ({"dim": 5120, "norm_eps": 1e-6}, 2048),
        ({"dim": 6656, "norm_eps": 1e-6}, 2048),
        ({"dim": 8192, "norm_eps": 1e-5}, 2048),
        ({"dim": 8192, "norm_eps": 1e-5, "n_kv_heads": 8}, 4096),
        ({"dim": 4096, "norm_eps": 1e-5, "rope_theta": 10_000}, 4096),
        ({"rope_theta": 500_000}, 8192),
        ({"rope_theta": 1_000_000}, 16_384),
        ({"rope_theta": 7}, ()),
        ({"hidden_dim": 8, "vocab_size": 32_768}, 32_768),
        ({"hidden_dim": 8, "vocab_size": 32_769}, ()),
        ({"hidden_dim": 8, "vocab_size": 32_768, "dim": 12_288}, ()),
        ({"hidden_dim": 8}, ()),
    ],
)
def test_the_context_of_the_published_model(keys, context):
    assert of_params(**keys)[CONTEXT] == context


def test_the_scaling_goes_with_the_release():
    for dim, factor in {2048: 32, 3072: 32, 4096: 8, 8192: 8, 16_384: 8}.items():
        found = of_params(dim=dim, use_scaled_rope=True)
        assert (found["rope_scaling"]["factor"], found[CONTEXT]) == (factor, 131_072)
    assert [each["factor"] for each in of_params(dim=64, use_scaled_rope=True)["rope_scaling"]] == [8, 32]


def test_the_keys_of_params_json_that_are_asked_about():
    idle = ["vocab_size", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "lora", "use_scaled_rope"]
    params = MetaParams("file", "file", dict.fromkeys([*idle, "dim", "moe"], 1) | {"vision_layers": -1})
    assert [question.answer for question in params.unread_keys(Llama)] == ["moe"]


def of_config(document, family=Llama, **options):
    return stated(Config("file", "file", document, **options), family)


def test_silence_means_something_only_in_a_whole_config():
    whole = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    assert of_config(whole) == whole | {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "rope_scaling": None}
    for missing in whole:
        part = {key: value for key, value in whole.items() if key != missing}
        assert of_config(part) == part
    ranks = {fact.key: fact.rank for fact in Config("file", "file", whole).facts(Mistral)}
    assert (ranks[CONTEXT], ranks["sliding_window"]) == (Rank.ASSUMED, Rank.SOURCE)


def test_null_is_a_value_only_where_it_can_be_one():
    nulls = dict.fromkeys(["sliding_window", "rope_theta", "head_dim", "architectures", "model_type"])
    assert of_config(nulls, Mistral) == {"sliding_window": None}
    assert of_config({"model_type": ""}) == {}
    assert of_config({"model_type": " LLaMA "}) == {"model_type": "llama"}


def test_the_rope_parameters_of_transformers_5():
    rope = {"rope_type": "default", "rope_theta": 50, "partial_rotary_factor": 1}
    assert of_config({"rope_parameters": rope, "rope_theta": 50}) == {"rope_theta": 50, "rope_scaling": None}
    scaled = of_config({"rope_parameters": {"rope_type": "linear", "factor": 2}})
    assert scaled == {"rope_scaling": {"type": "linear", "factor": 2}}
    twice = {"rope_parameters": {"rope_type": "linear", "factor": 2}, **scaled}
    assert of_config(twice) == scaled
    assert of_config({"rope_parameters": rope, "rope_scaling": {"type": "default"}})["rope_scaling"] is None
    for document, message in [
        ({"rope_parameters": rope, "rope_theta": 51}, "rope_theta and rope_parameters disagree"),
        ({"rope_parameters": rope | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": rope, **scaled}, "rope_scaling and rope_parameters disagree"),
        ({"rope_parameters": []}, "must be a JSON object"),
    ]:
        with pytest.raises(InputError, match=message):
            of_config(document)


def test_two_names_for_one_setting():
    both = {"rope_theta": 5, "theta": 7}
    assert of_config(both) == {"rope_theta": 5}
    assert of_config(both, is_beside_checkpoint=True) == {"rope_theta": (7, 5)}
    assert of_config(both | {"streamconv": {}}) == {"rope_theta": (7, 5)}
    assert of_config({"theta": 7}, may_be_trainer_config=False) == {}
    # Tulu's switch cannot say everything, so these differ in a file that nobody edited.
    linear = {"rope_scaling": {"type": "linear", "factor": 2}}
    assert of_config(linear | {"use_scaled_rope": False}, is_beside_checkpoint=True) == linear
    assert of_config({CONTEXT: 9, "use_scaled_rope": True}, is_beside_checkpoint=True)[CONTEXT] == 9
    assert of_config({CONTEXT: 9, "max_sequence_length": 8}, is_beside_checkpoint=True) == {CONTEXT: (8, 9)}


def test_a_key_in_two_letter_cases():
    assert read_config(MemoryFile(b'{"A": [1], " a": [1]}'), "file", BUDGET).document == {"a": [1]}
    with pytest.raises(InputError, match="given twice"):
        read_config(MemoryFile(b'{"A": 1, "a": 2}'), "file", BUDGET)


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("rope_theta", 1e4, 1e4),
        ("rope_theta", 5, (1e4, 5)),
        ("rope_scaling", {}, (None, {})),
        ("other", 5, 5),
    ],
)
def test_the_keys_that_flax_classes_ignore(key, value, wanted):
    assert plain(as_flax_ran_it(Fact(key, value, Rank.SOURCE, "file")).value) == wanted


@pytest.mark.parametrize(
    ("document", "step", "model_type"),
    [
        (None, None, None),
        ({"step": 3}, 3, None),
        ({"step": True, "gptj_config": {"model_type": "other"}}, None, "gptj"),
        ({"other_config": {}, "llama_config": {"model_type": ""}}, None, "llama"),
        ({"llama_config": {"model_type": "Gemma"}}, None, "gemma"),
        ({"llama_config": {"model_type": "video_llama"}}, None, "llama"),
    ],
)
def test_the_step_and_family_in_metadata(document, step, model_type):
    found = parse_metadata(pickle.dumps(document), "file")
    assert (found.step, found.model_type) == (step, model_type)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (pickle.dumps({})[:-1], "not a whole pickle"),
        (pickle.dumps([1]), "not EasyLM's metadata"),
        (pickle.dumps({"llama_config": 1}), "llama_config that cannot be read"),
    ],
)
def test_metadata_that_cannot_be_read(content, message):
    with pytest.raises(InputError, match=message):
        parse_metadata(content, "file")


def test_the_paths_in_a_runs_flags():
    assert Metadata("file", flags={"load_checkpoint": "params::/base"}).base_location == "/base"
    for flag in ("tokenizer", "tokenizer.vocab_file", "tokenizer.name"):
        assert Metadata("file", flags={"tokenizer": ""} | {flag: "/own"}).tokenizer_location == "/own"


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, ["own", "other"]),
        ({"load_llama_config": "json::file"}, ["own", "other"]),
        ({"llama.hidden_size": 1, "llama.own": 1, "optimizer.other": 1}, ["own"]),
        ({"llama.base_model": "7b", "llama.own": 1}, ["own"]),
        ({"gptj.n_embd": 1, "update_gptj_config": "dict(other=1)", "note": "own"}, ["other"]),
    ],
)
def test_only_a_scripts_own_keys_are_asked_about(flags, wanted):
    run = Metadata("file", 1, "llama", {"own": 1, "other": 1, "hidden_size": 64}, flags)
    assert [question.answer for question in run.unread_keys(Llama)] == wanted


@pytest.mark.parametrize(
    ("keys", "flags", "wanted"),
    [
        ({}, {}, ["clip_qkv"]),
        ({"streamconv": {}}, {}, []),
        ({}, {"load_llama_config": "json::file"}, []),
        ({}, {"load_llama_config": "7b", "note": "json::file"}, ["clip_qkv"]),
    ],
)
def test_a_key_that_our_own_json_may_have_brought(keys, flags, wanted):
    run = Metadata("file", 1, "llama", {"clip_qkv": 8, **keys}, flags)
    assert [question.answer for question in run.unread_keys(Llama)] == wanted


@pytest.mark.parametrize("verb", ["load", "update"])
def test_a_value_model_with_a_config_of_its_own(verb):
    for reward, has_score_head, eps in [("7b", True, 0.5), ("13b", False, 0.5), ("13b", True, ())]:
        flags = {f"{verb}_llama_config_policy": "7b", f"{verb}_llama_config_reward": reward}
        run = Metadata("file", 1, "llama", {"rms_norm_eps": 0.5}, flags)
        assert stated(run, has_score_head=has_score_head)["rms_norm_eps"] == eps


def test_the_keys_of_our_own_json_do_not_make_a_run_tulus():
    ours = {"theta": 1e4, "use_scaled_rope": False, "use_hf_rotary_emb": True}
    assert stated(Metadata("file", 1, "llama", ours))["rope_layout"] == ("interleaved", "half")
    assert stated(Metadata("file", 1, "llama", {"use_hf_rotary_emb": True}))["rope_layout"] == "half"
