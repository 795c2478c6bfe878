"""Where `verify` draws the line between a mismatch and what another tool may write otherwise."""

import shutil

import pytest

import streamconv
from streamconv import MismatchError
from streamconv.verifying.settings import are_equal
from tests.support import DATA, config_of, edit, fill
from tests.support.checkpoints import naive_conversion, random_params, save, save_folder

PARAMS = random_params(layers=1)
TENSORS = naive_conversion(PARAMS, head_dim=4)
ADDED = [{"id": 48, "content": "<new>", "special": True}]
VOCAB = {"<unk>": 0, "<s>": 1, "</s>": 2} | {f"t{id}": id for id in range(3, 48)}
TOKENIZER = {"added_tokens": ADDED, "model": {"type": "WordLevel", "vocab": VOCAB}}
TOKENIZER_CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


@pytest.fixture
def source(tmp_path):
    folder = save_folder(tmp_path / "source", TENSORS, bos_token_id=1, eos_token_id=2)
    return fill(folder, {"generation_config.json": {"bos_token_id": 1, "eos_token_id": 2, "top_k": 5}})


@pytest.fixture
def copy(source, out):
    """As another tool might have written it, without a record."""
    return shutil.copytree(source, out)


def test_what_was_compared(source, copy):
    result = streamconv.verify(source, copy)
    assert (result.tensors, result.parameters, result.dtype) == (12, 3568, "bfloat16")
    assert result.compared == ["config.json", "generation_config.json"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("score.weight", "holds score.weight, which SOURCE does not give"), ("model.own.weight", "own.weight")],
)
def test_a_tensor_too_many(source, copy, name, message):
    extra = {name: TENSORS["lm_head.weight"][:1]}
    save_folder(copy, TENSORS | extra, **config_of(source), architectures=["LlamaForCausalLM"])
    with pytest.raises(MismatchError, match=message):
        streamconv.verify(source, copy)


def test_a_tied_model_may_store_its_head_again(tmp_path, out):
    headless = {name: value for name, value in TENSORS.items() if name != "lm_head.weight"}
    source = save_folder(tmp_path / "source", headless, tie_word_embeddings=True)
    twice = headless | {"lm_head.weight": TENSORS["model.embed_tokens.weight"]}
    for is_tied, compared in [(True, 11), (False, 12)]:
        save_folder(out, twice, tie_word_embeddings=is_tied)
        assert streamconv.verify(source, out).tensors == compared


@pytest.mark.parametrize(
    ("name", "change", "aspect"),
    [
        ("tokenizer_config.json", {"bos_token": "t3"}, "BOS token"),
        ("tokenizer_config.json", {"add_bos_token": False}, "add_bos_token"),
        ("tokenizer_config.json", {"add_eos_token": True}, "add_eos_token"),
        ("tokenizer.json", {"added_tokens": [{"id": 48, "content": "<other>"}]}, "set of added tokens"),
        (
            "tokenizer.json",
            {"added_tokens": [*ADDED, {"id": 49, "content": "<more>"}]},
            "set of added tokens",
        ),
    ],
)
def test_a_tokenizer_that_encodes_otherwise(source, copy, name, change, aspect):
    for folder in (source, copy):
        fill(folder, {"tokenizer.json": TOKENIZER, "tokenizer_config.json": TOKENIZER_CONFIG})
    edit(copy / name, **change)
    with pytest.raises(MismatchError, match=f"has another {aspect} than"):
        streamconv.verify(source, copy)


def test_a_missing_tokenizer_is_a_mismatch_only_if_it_was_given(source, copy):
    fill(source, {"tokenizer.json": TOKENIZER, "tokenizer_config.json": TOKENIZER_CONFIG})
    assert streamconv.verify(source, copy).unchecked_files[-1].endswith(f"{source}, which OUTPUT lacks")
    with pytest.raises(MismatchError, match="holds no tokenizer"):
        streamconv.verify(source, copy, tokenizer=source)


@pytest.mark.parametrize(
    ("generation", "message"),
    [({"eos_token_id": 2, "top_k": 6}, "has 6 for top_k"), ({"top_k": 5}, "has null for eos_token_id")],
)
def test_a_generation_config_that_generates_otherwise(source, copy, generation, message):
    fill(copy, {"generation_config.json": generation})
    with pytest.raises(MismatchError, match=message):
        streamconv.verify(source, copy)


def test_a_generation_config_that_says_less_or_more_is_listed(source, copy):
    edit(source / "generation_config.json", transformers_version="4.41.0")
    fill(copy, {"generation_config.json": {"eos_token_id": [2], "own": 1, "transformers_version": "5.0.0"}})
    listed = streamconv.verify(source, copy).unchecked_files[-1]
    assert listed.startswith("bos_token_id, eos_token_id, top_k, transformers_version, own in generation")
    with pytest.raises(MismatchError, match="has null for top_k"):
        streamconv.verify(source, copy, settings={"top_k": 5})
    (copy / "generation_config.json").unlink()
    assert streamconv.verify(source, copy).unchecked_files[-1] == "generation_config.json, which OUTPUT lacks"


def test_only_end_tokens_may_come_in_any_order():
    assert are_equal("eos_token_id", [2, 7], [7, 2])
    assert not are_equal("eos_token_id", [2, 7], 2)
    assert not are_equal("other", [2, 7], [7, 2])


def test_shards_under_a_record_must_be_as_they_were_written(source, out):
    streamconv.convert(source, out)
    shard = out / "model-00001-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes().replace(b'"format":"pt"', b'"format":"np"'))
    with pytest.raises(MismatchError, match="lacks the metadata in its header"):
        streamconv.verify(source, out)


def test_the_last_token_id_is_one_below_the_vocabularys_size(source, out):
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        with pytest.raises(
            streamconv.InputError, match=rf"{key} 50 \(--set\) is outside the vocabulary of 50"
        ):
            streamconv.convert(source, out, settings={key: 50})
    streamconv.convert(source, out, settings={"eos_token_id": [2, 49]})
    assert config_of(out)["eos_token_id"] == [2, 49]


def test_a_setting_that_transformers_cannot_follow_is_no_match(out):
    streamconv.convert(DATA / "olmo", out)
    (out / "streamconv.json").unlink()
    with pytest.raises(streamconv.InputError, match="transformers has no such setting"):
        streamconv.verify(DATA / "olmo", out, settings={"rms_norm_eps": 0.5})


def test_the_record_stands_in_for_a_tokenizer_that_is_not_given_again(source, tmp_path, out):
    files = {"tokenizer.json": TOKENIZER, "tokenizer_config.json": TOKENIZER_CONFIG}
    given = fill(tmp_path / "given", files)
    edit(given / "tokenizer_config.json", bos_token="t3")
    streamconv.convert(fill(source, files), out, tokenizer=given)
    assert streamconv.verify(source, out).compared[-1] == "the tokenizer's recorded checksums"


def test_a_checkpoint_that_lacks_a_tensor_or_its_end(source, out):
    save(out, {name: value for name, value in PARAMS.items() if name != "lm_head/kernel"})
    with pytest.raises(MismatchError, match="lacks lm_head/kernel"):
        streamconv.verify(source, out)
    out.write_bytes(out.read_bytes()[:-1])
    with pytest.raises(MismatchError, match="is cut short"):
        streamconv.verify(source, out)


def test_the_tokenizer_beside_a_checkpoint_may_be_removed_but_not_changed(source, out):
    streamconv.to_easylm(fill(source, {"tokenizer.json": TOKENIZER}), out)
    beside = fill(out.with_suffix(".tokenizer"), {"tokenizer_config.json": {}})
    with pytest.raises(MismatchError, match=r"tokenizer_config\.json has changed"):
        streamconv.verify(source, out)
    shutil.rmtree(beside)
    assert streamconv.verify(source, out).unchecked_files[-1].endswith("is no longer there")


def test_an_edit_passes_only_if_it_is_a_setting_that_verify_was_given(source, out):
    streamconv.convert(source, out)
    edit(out / "config.json", own=1)
    with pytest.raises(MismatchError, match="differs from what SOURCE gives in own"):
        streamconv.verify(source, out, settings={"eos_token_id": 2})
