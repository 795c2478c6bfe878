"""The rules that choose among facts, each on the fewest facts that show it."""

from types import SimpleNamespace

import numpy as np
import pytest

from streamconv.basics.errors import InputError, SettingError, UsageError
from streamconv.families.gptj import GptJ
from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM, Weights
from streamconv.families.mistral import Mistral
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD, Sizes
from streamconv.settings.checks import check_settings, head_settings, unknown_setting
from streamconv.settings.decide import decide, decide_family, decide_vocabulary, mistaken_tokens
from streamconv.settings.facts import OF_NO_FAMILY, Doubt, Fact, Rank, as_typed, facts_of
from streamconv.settings.generation import Generation, generation_config, notes_on_generation
from streamconv.settings.options import check_options, checked_output
from streamconv.settings.presets import preset_name, suggestion

BOS, EOS, PAD = "bos_token_id", "eos_token_id", "pad_token_id"
CONTEXT, WINDOW, TIED = "max_position_embeddings", "sliding_window", "tie_word_embeddings"
SIZES = Sizes(vocab=50, hidden=16, ffn=24, layers=2, query_width=16, kv_width=8)


def weights(family=Llama, heads=(LM_HEAD,), sizes=SIZES):
    stored = {(role, None): SimpleNamespace(shape=(50, 16)) for role in (EMBEDDING, *heads)}
    return Weights(family, EASYLM, sizes, stored=stored)


def facts(**by_rank):
    return [fact for rank, values in by_rank.items() for fact in facts_of(values, Rank[rank], rank)]


def decided(key, given, of=None, **options):
    """A doubt as the tuple of its candidates."""
    value = decide(given, of or weights(), **options)[key].value
    return tuple(candidate for candidate, _ in value.candidates) if isinstance(value, Doubt) else value


def tokenizer(special=(), listed_ends=(), turn_ends=(), **roles):
    special = {"<unk>": 0, "<s>": 1, "</s>": 2, "<end>": 7} | dict(special)
    return SimpleNamespace(
        roles=roles, special=special, listed_ends=listed_ends, turn_ends=turn_ends, size=40
    )


def test_the_order_of_the_ranks():
    order = ["USER", "TOKENIZER", "RUN", "SOURCE", "OWN_TOKENIZER", "BASE", "INHERITED", "PRESET", "ASSUMED"]
    for first in range(len(order)):
        given = facts(**{rank: {BOS: 10 + order.index(rank)} for rank in reversed(order[first:])})
        assert decided(BOS, given) == 10 + first


@pytest.mark.parametrize(
    ("higher", "lower", "wanted"),
    [
        ("RUN", "SOURCE", (5, 7)),
        ("RUN", "BASE", (5, 7)),
        ("SOURCE", "BASE", (5, 7)),
        ("USER", "RUN", 5),
        ("RUN", "PRESET", 5),
        ("BASE", "PRESET", 5),
    ],
)
def test_the_files_that_must_agree_on_the_mathematics(higher, lower, wanted):
    assert decided("rope_theta", facts(**{higher: {"rope_theta": 5}, lower: {"rope_theta": 7}})) == wanted


def test_the_more_special_family_wins():
    llama, mistral, gemma = ({"model_type": name} for name in ("llama", "mistral", "gemma"))
    assert decide_family(facts(RUN=llama, BASE=mistral)).value == "mistral"
    assert decide_family(facts(RUN=mistral, BASE=llama)).value == "mistral"
    assert decide_family(facts(USER=llama, BASE=mistral)).value == "llama"
    assert decide_family(facts(RUN=llama, PRESET=gemma)).value == "llama"
    with pytest.raises(SettingError, match="files disagree"):
        decide_family(facts(RUN=llama, BASE=gemma))
    for model_type, title in {"opt": "OPT", "roberta": "RoBERTa", "other": "other"}.items():
        with pytest.raises(InputError, match=f"seems to be {title}: RUN says so .*--no-metadata"):
            decide_family(facts(RUN={"model_type": model_type}))


def test_a_vocabulary_only_grows():
    assert decide_vocabulary(facts(USER={"vocab_size": 50}), weights()).value == 50
    with pytest.raises(InputError, match="never cut"):
        decide_vocabulary(facts(USER={"vocab_size": 49}), weights())
    assert decided("vocab_size", facts(BASE={"vocab_size": 49}, PRESET={"vocab_size": 51})) == 50
    for rank, vocab in [("BASE", 51), ("SOURCE", 49)]:
        with pytest.raises(InputError, match=f"it has vocab_size {vocab}, but the tensors have 50"):
            decide(facts(**{rank: {"vocab_size": vocab}}), weights())


def test_token_ids_that_nobody_chose():
    assert mistaken_tokens({BOS: 0, EOS: 1, PAD: 50}, weights()) == {BOS: 0, EOS: 1, PAD: 50}
    assert mistaken_tokens({BOS: 0, EOS: 2, PAD: 49}, weights()) == {}


@pytest.mark.parametrize(
    ("trained", "context", "window"), [(7, 7, 8), (8, 32, 8), (9, 9, None)], ids=["within", "at", "past"]
)
def test_a_run_from_a_base_with_a_window(trained, context, window):
    given = facts(RUN={CONTEXT: trained}, BASE={CONTEXT: 32, WINDOW: 8})
    assert [decided(key, given, weights(Mistral)) for key in (CONTEXT, WINDOW)] == [context, window]


def test_an_import_cuts_the_context_to_the_window():
    for stated, wanted in [(9, (8, Rank.FOR_TRAINING)), (8, (8, Rank.SOURCE))]:
        found = decide(facts(SOURCE={CONTEXT: stated, WINDOW: 8}), weights(Mistral), for_trainer=True)
        assert (found[CONTEXT].value, found[CONTEXT].rank) == wanted


def test_the_layout_of_a_base_says_nothing_sure_of_the_source():
    half, usual = (Fact("rope_layout", name, Rank.BASE, "", "base") for name in ("half", "interleaved"))
    assert decided("rope_layout", [half], from_trainer=True) == ("half", "interleaved")
    assert decided("rope_layout", [half]) == "interleaved"
    assert decided("rope_layout", [usual], from_trainer=True) == "interleaved"


@pytest.mark.parametrize(
    ("own", "stated", "wanted"),
    [
        ({}, {}, 2),
        ({"listed_ends": [0, 1, 39, 40, -1]}, {}, [2, 39]),
        ({"listed_ends": [0], "special": {"<|endoftext|>": 0}}, {}, [2, 0]),
        ({"turn_ends": [7]}, {}, [2, 7]),
        ({}, {"BASE": {EOS: [1, 7, 9]}}, [2, 7]),
        ({}, {"SOURCE": {EOS: [1, 9]}}, [2, 1]),
        ({}, {"INHERITED": {EOS: 7}}, [2, 7]),
    ],
)
def test_the_end_tokens_with_a_tokenizer(own, stated, wanted):
    given = tokenizer(unk_token=0, bos_token=1, eos_token=2, **own)
    assert decided(EOS, facts(**stated), tokenizer=given) == wanted


def test_a_tokenizers_padding_only_replaces_one_that_is_stated():
    given = tokenizer(bos_token=1, pad_token=7)
    assert PAD not in decide([], weights(), tokenizer=given)
    assert decided(PAD, facts(SOURCE={PAD: 3}), tokenizer=given) == 7
    assert decided(BOS, facts(SOURCE={BOS: 3}), tokenizer=given) == 1
    assert decided(EOS, facts(SOURCE={EOS: 9}), tokenizer=given) == 9
    assert decided(EOS, facts(SOURCE={EOS: 9}), tokenizer=tokenizer(eos_token=None)) is None


@pytest.mark.parametrize(
    ("own", "stated", "from_trainer", "wanted"),
    [
        (None, {"SOURCE": {PAD: 2, EOS: 2}}, False, 2),
        (None, {"INHERITED": {PAD: 3, EOS: 2}}, True, 3),
        ({"pad_token": 7, "unk_token": 0}, {}, True, 7),
        ({"pad_token": 2, "unk_token": 0}, {}, True, 0),
        ({"pad_token": 2, "unk_token": 0}, {}, False, 2),
        ({"unk_token": 0}, {"INHERITED": {PAD: 7}}, True, 7),
        ({"unk_token": 0}, {"INHERITED": {PAD: 9}}, True, 0),
        ({"unk_token": 0}, {"USER": {PAD: 7}}, True, 7),
        ({"special": {"<spade>": 8, "<|right_PAD|>": 9}}, {}, True, 9),
    ],
)
def test_a_reward_models_padding(own, stated, from_trainer, wanted):
    options = {"tokenizer": own and tokenizer(eos_token=2, **own), "from_trainer": from_trainer}
    assert decided(PAD, facts(**stated), weights(heads=[SCORE_HEAD]), **options) == wanted


@pytest.mark.parametrize(
    ("typed", "message"), [({PAD: 2}, "not EOS"), ({PAD: 9}, "special tokens"), ({}, "other than EOS")]
)
def test_a_reward_model_without_usable_padding(typed, message):
    with pytest.raises(InputError, match=message):
        decide(
            facts(USER=typed),
            weights(heads=[SCORE_HEAD]),
            tokenizer=tokenizer(eos_token=2),
            from_trainer=True,
        )


def test_the_class_of_a_model_with_two_heads():
    both, key = weights(heads=[LM_HEAD, SCORE_HEAD]), "architectures"
    assert decided(key, [], both) == (["LlamaForCausalLM"], ["LlamaForSequenceClassification"])
    assert decided(key, facts(USER={key: ["forcausallm"]}), both) == ["LlamaForCausalLM"]
    assert decided(key, facts(SOURCE={key: ["LlamaModel"]})) == ["LlamaForCausalLM"]
    with pytest.raises(InputError, match="there is no score/kernel, so this is a LlamaForCausalLM"):
        decide(facts(USER={key: ["ForSequenceClassification"]}), weights())


def test_only_the_source_can_say_that_a_stored_head_is_a_copy():
    assert decided(TIED, facts(SOURCE={TIED: True})) is True
    assert decided(TIED, facts(BASE={TIED: True})) is False
    assert decided(TIED, facts(BASE={TIED: True}), weights(heads=[])) is True


def test_any_head_setting_fixes_the_others():
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 2}
    for key, value in heads.items():
        assert head_settings({key: value}, SIZES) == heads
    assert head_settings({"head_dim": 8}, SIZES)["num_key_value_heads"] == 1
    for misfit in ({"head_dim": 1}, {"head_dim": 16}, {"num_attention_heads": 7}, heads | {"head_dim": 4}):
        with pytest.raises(ValueError, match=r"one even size. The head counts that do are \[2, 4, 8\]"):
            head_settings(misfit, SIZES)


def test_the_names_that_may_be_typed():
    nulls = dict.fromkeys(["architectures", "num_key_value_heads", "head_dim"])
    assert check_settings(Llama, nulls | {"model_type": "llama", "mlp_bias": False}) == {}
    with pytest.raises(ValueError, match="LLaMA has no setting n_embd"):
        check_settings(Llama, {"n_embd": 1})
    assert unknown_setting("thetta", ["theta"]).endswith("did you mean theta?")
    for name in ("dtype", "torch_dtype"):
        assert unknown_setting(name, ["theta"]).endswith("use --dtype")


def test_the_ways_of_generating_that_may_be_typed():
    least = {"do_sample": False, "temperature": 0.1, "repetition_penalty": 0.1, "lora_alpha": 0.1}
    least |= {"top_p": 0, "min_p": 0, "typical_p": 0, "top_k": 0, "no_repeat_ngram_size": 0}
    least |= {"num_beams": 1, "max_length": 1, "max_new_tokens": 1}
    assert {key: check(least[key]) for key, check in OF_NO_FAMILY.items()} == least
    for key, value in least.items():
        with pytest.raises(ValueError, match=r"\w"):
            OF_NO_FAMILY[key](value - 1)


def test_a_value_as_it_is_typed_in_a_shell():
    given = [1e-5, 10_000.0, None, "half", [1, 2], {"a": 1}]
    assert list(map(as_typed, given)) == ["1e-05", "10000", "null", "half", "'[1,2]'", "'{\"a\":1}'"]


def test_presets_by_name_and_by_shape():
    assert preset_name(" Llama3.1-8B ") == "llama31_8b"
    assert suggestion(weights(sizes=Sizes(32_000, 8192, 22_016, 80, 8192, 8192))).endswith(
        ": --preset llama_65b would set num_attention_heads 64, max_position_embeddings 2048, "
        "rms_norm_eps 1e-05, rope_theta 10000, rope_scaling null"
    )
    assert suggestion(weights()) == ""


@pytest.mark.parametrize(
    ("document", "stated", "wanted"),
    [
        ({PAD: -1, EOS: "2", "_from_model_config": True}, {}, {EOS: 2}),
        ({PAD: 1}, {"SOURCE": {BOS: 3, PAD: 4}}, {PAD: 1, BOS: 3}),
        ({EOS: [2, 7]}, {"TOKENIZER": {EOS: [7, 2]}}, {EOS: [2, 7]}),
        ({EOS: [2, 7]}, {"TOKENIZER": {EOS: 9}}, {EOS: 9}),
        ({EOS: [2, 7], "top_k": 5}, {"USER": {EOS: 2, "top_k": None}}, {EOS: 2}),
    ],
)
def test_what_changes_in_a_generation_config(document, stated, wanted):
    settings = {fact.key: fact for fact in facts(**stated)}
    assert generation_config([Generation("file", None, document)], settings, weights()) == wanted


def test_a_way_of_sampling_is_idle_without_sampling():
    for key in ("temperature", "top_k", "top_p", "min_p", "typical_p"):
        settings = {key: Fact(key, 1, Rank.USER, "--set")}
        assert f"ignores {key} unless" in notes_on_generation({key: 1}, [], settings)[0]
        assert notes_on_generation({key: 1, "do_sample": True}, [], settings) == []
        assert notes_on_generation({key: 1}, [], {}) == []


def test_options_in_their_one_proper_form():
    typed = {" Head_Dim ": np.int64(4), EOS: (np.int8(2), 7)}
    found = check_options(
        {"dtype": " BFloat16", "ignore_key": ("A, b", "c"), "settings": typed, "base": None}
    )
    assert (found.dtype, found.ignore_key) == ("bf16", ["a", "b", "c"])
    assert repr(found.settings) == "{'head_dim': 4, 'eos_token_id': [2, 7]}"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"own": 1}, "unknown option own"),
        ({"adapter": 1}, "--adapter must be True or False"),
        ({"max_memory": True}, "--max-memory must be a size"),
        ({"dtype": "fp8"}, "choose from keep, bf16, fp16, fp32"),
        ({"rope_layout": "other"}, "choose from interleaved, half"),
        ({"settings": 1}, "--set must be a dict"),
        ({"settings": {"head_dim": 2, "HEAD_DIM": 4}}, "given twice"),
        ({"base": ""}, "empty or not a path"),
        ({"base": "a\0"}, "empty or not a path"),
        ({"base": "s3://bucket/../a"}, "as a folder's name"),
        ({"base": "gs://bucket/./a"}, "as a folder's name"),
        ({"metadata": "a", "no_metadata": True}, "exclude each other"),
        ({"rope_layout": "half", "settings": {"rope_layout": "half"}}, "the same option"),
    ],
)
def test_options_that_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        check_options(given)


def test_the_output_is_named_in_its_own_messages():
    for location, message in {"": "^OUTPUT is empty", "model.GGUF/": "does not write GGUF"}.items():
        with pytest.raises(UsageError, match=message):
            checked_output(location)


def test_a_config_may_state_the_vocabulary_from_before_an_adapter_changed_it():
    fewer = weights(sizes=Sizes(40, 16, 24, 2, 16, 8))
    assert decided("vocab_size", facts(BASE={"vocab_size": 50}), fewer) == 40


def test_one_setting_under_two_names():
    assert check_settings(GptJ, {"n_head": 4, "num_attention_heads": "4"}) == {"num_attention_heads": 4}
    with pytest.raises(ValueError, match="given twice"):
        check_settings(GptJ, {"n_head": 4, "num_attention_heads": 2})


def test_a_typed_head_count_sets_aside_what_the_base_says_of_heads():
    given = facts(USER={"num_attention_heads": 2}, BASE={"head_dim": 3})
    assert decided("head_dim", given) == 8


def test_a_typed_layout_may_correct_only_a_runs_metadata_on_the_way_to_a_folder():
    typed, stored = {"rope_layout": "half"}, {"rope_layout": "interleaved"}
    assert decided("rope_layout", facts(USER=typed, RUN=stored), from_trainer=True) == "half"
    for rank, for_trainer in [("RUN", True), ("SOURCE", False)]:
        with pytest.raises(InputError, match="does not reorder it"):
            decide(facts(USER=typed, **{rank: stored}), weights(), from_trainer=True, for_trainer=for_trainer)
