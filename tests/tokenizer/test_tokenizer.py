"""Tokenizers, against sentencepiece and the tokenizers library. The full tests add transformers."""

import codecs
import json
import shutil
import sys

import pytest
import sentencepiece

import streamconv
from streamconv.basics.memory import Budget
from streamconv.tokenizer import (
    UnsupportedTokenizerError,
    fit_to_embedding,
    has_tokenizer,
    load_tokenizer,
    loads_in_trainers,
)
from tests.support import CASES, DATA, config_of, contents, edit, fill, model_files
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, save
from tests.support.probe_tokenizers import ids_of
from tests.support.spm import hard_texts, many_pieces, model_of, train

GQA, SAMPLE = DATA / "gqa", DATA / "sample/tokenizer.model"
BYTES = contents(CASES / "pad_token")


def loaded(folder, files, **options):
    return load_tokenizer(str(fill(folder, files)), Budget(None), **options)


def bytes_with(config=(), **steps):
    """The tokenizer of 261 tokens, with other options or other steps."""
    return BYTES | {
        "tokenizer.json": json.loads(BYTES["tokenizer.json"]) | steps,
        "tokenizer_config.json": json.loads(BYTES["tokenizer_config.json"]) | dict(config),
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("source") / "model", random_params(vocab=1216, hidden=4, layers=1))


@pytest.mark.parametrize("kind", ["llama", "ahma", "no_dummy_prefix", "across_words", "other_ids"])
def test_ids_are_sentencepieces(source, tmp_path, out, kind):
    """Each NFKC kind takes seconds, so the others are left to the full tests."""
    streamconv.convert(source, out, tokenizer=fill(tmp_path, {"spm": train(kind)}) / "spm", settings=SETTINGS)
    processor, texts = sentencepiece.SentencePieceProcessor(model_proto=train(kind)), hard_texts(1000)
    assert ids_of(out, texts) == processor.encode(texts, add_bos=True)
    assert (config_of(out)["bos_token_id"], config_of(out)["eos_token_id"]) == (
        processor.bos_id(),
        processor.eos_id(),
    )


@pytest.mark.parametrize("kind", ["llama", "ahma", "nfkc"])
def test_a_space_after_a_control_token_is_not_doubled(source, tmp_path, out, kind):
    streamconv.convert(source, out, tokenizer=fill(tmp_path, {"spm": train(kind)}) / "spm", settings=SETTINGS)
    wolf = sentencepiece.SentencePieceProcessor(model_proto=train(kind)).encode("The wolf")
    assert ids_of(out, ["</s> The wolf", "</s>The wolf"]) == [[1, 2, *wolf]] * 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "unigram", "hard_vocab_limit": False}, "unigram"),
        ({"model_type": "char", "hard_vocab_limit": False}, "character"),
        ({"treat_whitespace_as_suffix": True}, "whitespace after"),
        ({"user_defined_symbols": "ｆｕ"}, "user-defined symbol"),
    ],
)
def test_a_kind_that_cannot_be_exact_is_refused(cli, source, tmp_path, out, changes, reason):
    (tmp_path / "spm").write_bytes(train("ahma", **changes))
    cli("convert", source, out, *FLAGS, "--tokenizer", tmp_path / "spm").refused("exactly", reason)
    assert not out.exists()


def test_custom_rules_are_refused(cli, source, tmp_path, out):
    (tmp_path / "rules.tsv").write_text("61 62\t63\n")
    (tmp_path / "spm").write_bytes(train("ahma", normalization_rule_tsv=str(tmp_path / "rules.tsv")))
    cli("convert", source, out, *FLAGS, "--tokenizer", tmp_path / "spm").refused("rules")


def test_a_tokenizer_of_the_wrong_size_whether_given_or_staying(cli, tmp_path, out):
    small, large = (save(tmp_path / str(vocab), random_params(vocab=vocab)) for vocab in (259, 261 + 1025))
    cli("convert", small, out, *FLAGS, "--tokenizer", CASES / "pad_token").refused("261 tokens", "259 rows")
    cli("convert", large, out, *FLAGS, "--tokenizer", CASES / "pad_token").refused(
        "1,025", "--allow-small-tokenizer"
    )
    cli("convert", large, fill(out, BYTES), *FLAGS).refused("1,025", "would stay in OUTPUT")
    assert cli("convert", large, out, *FLAGS, "--allow-small-tokenizer").code == 0
    assert BYTES.items() < contents(out).items()
    assert (config_of(out)["bos_token_id"], config_of(out)["eos_token_id"]) == (256, 257)
    assert cli("verify", large, out).code == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "tiktoken file"),
        ({"tokenizer.model": SAMPLE.read_bytes()[:5000]}, "not a sound"),
        ({"tokenizer.json": {"model": {}}}, "not a sound"),
        ({"tokenizer.json": {"model": {"type": "bpe", "vocab": {"a": 0}}}}, "not a sound"),
        ({"tokenizer.json": {"model": {"vocab": {"a": 0}, "merges": ["a b"]}}}, "merge"),
        ({"tokenizer.json": b'{"model": {"vocab": {"a": NaN}}}'}, "not a sound"),
        (contents(CASES / "lfs_pointer"), "Git LFS"),
        (BYTES | {"tokenizer.model": b"junk"}, "tokenizer.model"),
        (BYTES | {"special_tokens_map.json": b"{"}, "special_tokens_map.json"),
        (BYTES | {"chat_template.jinja": b"\xe4"}, "UTF-8"),
        (BYTES | {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Class", None]}}}, "auto_map"),
        (BYTES | {"tokenizer_config.json": {"eos_token": "<absent>"}}, "<absent>"),
        (BYTES | {"tokenizer_config.json": {"model_max_length": "256"}}, "model_max_length"),
        ({"tekken.json": {}}, "Tekken format"),
        ({"vocab.json": {"a": 0}}, "holds no tokenizer.json"),
    ],
    ids=range(15),
)
def test_nothing_unreadable_is_published(cli, tmp_path, out, files, message):
    cli("convert", GQA, out, "--tokenizer", fill(tmp_path / "tokenizer", files)).refused(message)
    assert not out.exists()


def test_the_tokenizer_outranks_an_early_config_and_lists_every_end(out):
    streamconv.convert(DATA / "sample", out / "a", tokenizer=SAMPLE, config=CASES / "early_ids/config.json")
    assert config_of(out / "a", "generation_config.json") == {"bos_token_id": 1, "eos_token_id": 2}
    streamconv.convert(GQA, out / "b", tokenizer=CASES / "stop_list")
    assert config_of(out / "b", "generation_config.json") == {
        "bos_token_id": 256,
        "eos_token_id": [257, 258, 259],
    }


LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
TEMPLATES = {
    LOOP % "<|pad|>{{ m.role }}\n{{ m.content }}<|eot_id|>": [259],
    LOOP % "{{ m.content }}{% if m.tool_calls %}<|eom_id|>{% else %}<|eot_id|>{% endif %}": [259, 258],
    LOOP % "{{ m.content }}{# not <|eom_id|> #}<|eot_id|>": [259],
    LOOP % "{{ m.content + eos_token }}": [257],
    LOOP % "{{ m.content }}<|end_of_text|>": [257],
    LOOP % "{{ m.content }}<|pad|>": [],
    LOOP % "{{ m.content }}<|pad|>" + "{{ eos_token }}": [],
    LOOP % "{{ m.content + pad_token }}": [],
    LOOP % "{{ m.content + '<|' + 'pad' + '|>' }}": [],
}


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_the_token_that_ends_a_turn_is_found_or_said_to_be_unknown(template):
    plain = load_tokenizer(str(CASES / "pad_token"), Budget(None))
    assert not plain.has_unknown_turn_end
    tokenizer = plain.with_templates({"default": template})
    assert tokenizer.turn_ends == TEMPLATES[template]
    assert tokenizer.has_unknown_turn_end == (not TEMPLATES[template])


@pytest.mark.parametrize(
    "template",
    [
        LOOP % "### {{ m['role'] }}:\n{{ m.content }}\n\n",
        "{{ bos_token }}" + LOOP % "{{ m.content }}{# <|pad|> #}" + "{{ eos_token }}",
        LOOP % "{{ m.content }}<|im_end|>",  # This tokenizer would spell it out.
    ],
    ids=range(3),
)
def test_a_template_that_writes_no_special_token_needs_no_further_end(tmp_path, out, template):
    given = fill(tmp_path, {"template": template}) / "template"
    streamconv.convert(GQA, out, tokenizer=CASES / "pad_token", chat_template=given)
    assert config_of(out, "generation_config.json")["eos_token_id"] == 257


def test_a_user_symbol_in_a_template_may_end_a_turn(tmp_path):
    tokenizer = loaded(tmp_path, {"tokenizer.model": train("llama", user_defined_symbols="[END]")})
    assert tokenizer.with_templates({"default": LOOP % "{{ m.content }}[END]"}).has_unknown_turn_end


def test_user_symbols_are_listed_for_llama_cpp(tmp_path, out):
    tokenizer = loaded(tmp_path / "given", {"tokenizer.model": train("ahma")})
    listed = config_of(fill(out, tokenizer.files(64)), "added_tokens.json")
    assert listed == {"[INST]": 3, "[/INST]": 4, "<<SYS>>": 5, "<</SYS>>": 6}
    assert load_tokenizer(str(out), Budget(None)).added == {0: "<unk>", 1: "<s>", 2: "</s>"}


def exported_again(case, tmp_path, **options):
    streamconv.to_easylm(case / "hf", tmp_path / "model")
    streamconv.convert(tmp_path / "model", tmp_path / "back", config=case / "hf", **options)
    return tmp_path / "back"


def test_a_sentencepiece_user_symbol_can_end_a_turn(tmp_path):
    case = CASES / "gemma_end_of_turn"
    back = exported_again(
        case, tmp_path, tokenizer=case / "tokenizer.model", chat_template=case / "template.jinja"
    )
    assert config_of(back, "generation_config.json")["eos_token_id"] == [1, 5]


def test_an_unknown_end_of_turn_is_asked_for(cli, tmp_path, out):
    template = fill(tmp_path, {"template": LOOP % "{{ m.content }}<|pad|>"}) / "template"
    command = ["convert", GQA, out, "--tokenizer", CASES / "pad_token", "--chat-template", template]
    cli(*command).refused("--set eos_token_id")
    assert cli(*command, "--set=eos_token_id=[257,260]").code == 0
    assert config_of(out, "generation_config.json")["eos_token_id"] == [257, 260]
    assert cli("verify", GQA, out).code == 0


def test_the_earliest_name_of_llamas_class(tmp_path):
    case = CASES / "llama1_tokenizer_class"
    back, texts = exported_again(case, tmp_path, tokenizer=case / "hf"), hard_texts(100)
    processor = sentencepiece.SentencePieceProcessor(str(case / "hf/tokenizer.model"))
    assert ids_of(back, texts) == processor.encode(texts, add_bos=True)


def with_added_pad(form):
    """Tokenizers of 1,200 or 260 tokens, and a padding token after them."""
    named = {"tokenizer_class": "LlamaTokenizer", "pad_token": "<pad>"}
    return {
        "added_tokens.json": {"tokenizer.model": train("llama"), "added_tokens.json": {"<pad>": 1200}},
        "only named": {"tokenizer.model": train("llama"), "tokenizer_config.json": named},
        "tokenizer.json": BYTES,
    }[form]


@pytest.mark.parametrize(
    ("form", "rows", "pad"),
    [("added_tokens.json", 1200, None), ("only named", 1200, 0), ("tokenizer.json", 260, 257)],
)
def test_a_padding_token_past_the_last_row_is_dropped(tmp_path, out, form, rows, pad):
    given = load_tokenizer(str(fill(tmp_path / "given", with_added_pad(form))), Budget(None))
    fitted = fit_to_embedding(given, rows, allow_small=False)
    assert (given.size, fitted.size, fitted.roles.get("pad_token")) == (rows + 1, rows, pad)
    assert max(ids_of(fill(out, fitted.files(64)), ["a<pad><|pad|>"])[0]) < rows
    assert load_tokenizer(str(out), Budget(None)).size == rows
    assert any("is left out" in note for note in fitted.notes)
    assert fit_to_embedding(given, rows + 1, allow_small=False) is given


@pytest.mark.parametrize("way", ["given", "with its config", "carried along"])
def test_a_padding_id_past_the_last_row_reaches_no_file(cli, tmp_path, out, way):
    source, base = save(tmp_path / "model", random_params(vocab=260)), tmp_path / "base"
    streamconv.convert(source, base, settings=SETTINGS)
    (base / "streamconv.json").unlink()
    edit(fill(base, BYTES) / "config.json", pad_token_id=260)
    command = {
        "given": [source, out, *FLAGS, "--tokenizer", base],
        "with its config": [source, out, "--config", base, "--tokenizer", base],
        "carried along": [base, out],
    }[way]
    outcome = cli("convert", *command)
    assert outcome.code == 0, outcome.err
    assert config_of(out).get("pad_token_id") in (None, 257)
    assert config_of(out, "generation_config.json").get("pad_token_id") in (None, 257)
    assert load_tokenizer(str(out), Budget(None)).size == 260
    assert cli("verify", command[0], out).code == 0


def test_a_tokenizer_in_the_output_is_not_rewritten_to_drop_its_padding(cli, tmp_path, out):
    source = save(tmp_path / "model", random_params(vocab=260))
    cli("convert", source, fill(out, BYTES), *FLAGS, "--overwrite").refused("tokenizer.json")
    assert contents(out) == BYTES


def test_any_other_token_past_the_last_row_is_refused(tmp_path):
    files = {"tokenizer.model": train("llama"), "added_tokens.json": {"<|im_end|>": 1200}}
    with pytest.raises(streamconv.InputError, match="1,201 tokens"):
        fit_to_embedding(load_tokenizer(str(fill(tmp_path, files)), Budget(None)), 1200, allow_small=False)


def test_many_unused_rows_are_fine_if_the_tokenizers_own_model_has_them(tmp_path):
    tokenizer = load_tokenizer(
        str(fill(tmp_path, BYTES | {"config.json": {"vocab_size": 2646}})), Budget(None)
    )
    assert fit_to_embedding(tokenizer, 2646, allow_small=False) is tokenizer
    with pytest.raises(streamconv.InputError, match="--allow-small-tokenizer"):
        fit_to_embedding(tokenizer, 2647, allow_small=False)


@pytest.mark.parametrize(
    "files", [{"tokenizer.model": b"IQ== 0\nIg== 1\n"}, {"tekken.json": {}}], ids=["tiktoken", "tekken"]
)
def test_a_foreign_format_is_a_tokenizer_that_is_not_supported(tmp_path, files):
    assert has_tokenizer(files)
    assert not has_tokenizer(["config.json", "tokenizer_config.json"])
    for location in (fill(tmp_path, files), tmp_path / next(iter(files))):
        with pytest.raises(UnsupportedTokenizerError, match="Hugging Face folder"):
            load_tokenizer(str(location), Budget(None))
    assert load_tokenizer(str(fill(tmp_path, BYTES)), Budget(None)).size == 261


@pytest.mark.parametrize(("name", "kind"), [("tokenizer.model", "tiktoken"), ("tekken.json", "Tekken")])
def test_a_source_converts_without_its_unsupported_tokenizer(tmp_path, out, name, kind):
    streamconv.convert(GQA, tmp_path / "hf")
    result = streamconv.convert(fill(tmp_path / "hf", {name: b"IQ== 0\nIg== 1\n"}), out)
    assert any(kind in note for note in result.notes)
    assert not has_tokenizer(contents(out))


def test_files_as_windows_saves_them(tmp_path):
    marked = {name: codecs.BOM_UTF8 + content for name, content in BYTES.items()}
    clean = load_tokenizer(str(CASES / "pad_token"), Budget(None))
    assert load_tokenizer(str(fill(tmp_path, marked)), Budget(None)).files(64) == clean.files(64)
    fill(tmp_path, {"tokenizer_config.json": BYTES["tokenizer_config.json"].decode().encode("utf-16")})
    with pytest.raises(streamconv.InputError, match="save it as UTF-8"):
        load_tokenizer(str(tmp_path), Budget(None))


def test_score_names_the_extra_that_a_tokenizer_json_needs(cli, out, monkeypatch):
    streamconv.convert(GQA, out, tokenizer=CASES / "pad_token")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    cli("score", out).refused("streamconv[text]", code=2)


def test_a_chat_template_may_be_in_a_config(cli, tmp_path, out):
    given = CASES / "stop_list/tokenizer_config.json"
    streamconv.convert(GQA, out, tokenizer=CASES / "pad_token", chat_template=given)
    assert (
        config_of(out, "tokenizer_config.json")["chat_template"]
        == json.loads(given.read_text())["chat_template"]
    )
    flags = ["--tokenizer", CASES / "pad_token", "--chat-template", CASES / "pad_token/tokenizer_config.json"]
    cli("convert", GQA, tmp_path / "other", *flags).refused("has no chat_template")


def test_a_reward_model_never_pads_with_eos(cli, tmp_path, out):
    def pads(folder):
        return config_of(folder)["pad_token_id"], config_of(folder, "tokenizer_config.json")["pad_token"]

    streamconv.convert(DATA / "reward", out / "a", tokenizer=SAMPLE, settings={"eos_token_id": 2})
    assert pads(out / "a") == (0, "<unk>")
    tokenizer = fill(tmp_path / "tokenizer", BYTES)
    edit(tokenizer / "tokenizer_config.json", pad_token="<|end_of_text|>")
    streamconv.convert(DATA / "reward", out / "b", tokenizer=tokenizer)
    assert pads(out / "b") == (260, "<|pad|>")
    streamconv.verify(DATA / "reward", out / "b")
    fill(tokenizer, {"tokenizer.json": BYTES["tokenizer.json"].replace(b"<|pad|>", b"<|spare|>")})
    flags = [DATA / "reward", out / "c", "--tokenizer", tokenizer]
    cli("convert", *flags).refused("--set pad_token_id=N")
    cli("convert", *flags, "--set=pad_token_id=257").refused("not EOS")
    assert cli("convert", *flags, "--set=pad_token_id=260").code == 0
    assert pads(out / "c") == (260, "<|spare|>")


def test_score_reads_a_tokenizer_json(out):
    streamconv.convert(GQA, out, tokenizer=CASES / "pad_token")
    assert (
        streamconv.score(out, text="hello").loss
        == streamconv.score(out, ids=[256, *ids_of(out, ["hello"])[0]]).loss
    )


def test_a_new_tokenizer_leaves_nothing_of_the_old(cli, tmp_path, out):
    fill(out, BYTES | {"chat_template.jinja": "old", "additional_chat_templates/tools.jinja": "old"})
    cli("convert", GQA, out, "--tokenizer", SAMPLE, "--overwrite").refused("additional_chat_templates")
    shutil.rmtree(out / "additional_chat_templates")
    cli("convert", GQA, out, "--tokenizer", SAMPLE).refused("--overwrite")
    streamconv.convert(GQA, out, tokenizer=SAMPLE, overwrite=True)
    streamconv.convert(GQA, tmp_path / "fresh", tokenizer=SAMPLE)
    assert model_files(out) == model_files(tmp_path / "fresh")


TEMPLATE_STEP = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [300], "tokens": ["<s>"]}},
}
PADDING_STEP = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 0, "pad_token": "<|pad|>"}
PAST_THE_LAST_ROW = {
    "post-processor": bytes_with(post_processor=TEMPLATE_STEP),
    "nested": bytes_with(post_processor={"type": "Sequence", "processors": [TEMPLATE_STEP]}),
    "bert": bytes_with(post_processor={"type": "BertProcessing", "cls": ["a", 1], "sep": ["b", 300]}),
    "padding": bytes_with(padding=PADDING_STEP | {"pad_id": 300}),
    "role": bytes_with({"mask_token": "<new>"}),
    "own role": bytes_with({"image_token": {"content": "<new>"}}),
    "listed": bytes_with({"additional_special_tokens": ["<new>"]}),
    "extra": bytes_with({"additional_special_tokens": ["a"], "extra_special_tokens": {"x_token": "<new>"}}),
    "map": BYTES | {"special_tokens_map.json": {"additional_special_tokens": [{"content": "<new>"}]}},
    "low id": bytes_with({"added_tokens_decoder": {"5": {"content": "<new>"}}}),  # It gets the next id.
    "low id in a file": BYTES | {"added_tokens.json": {"<new>": 5}},
}


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("way", PAST_THE_LAST_ROW)
def test_every_way_to_an_id_without_a_row_is_refused(tmp_path, way, stays):
    tokenizer = loaded(tmp_path, PAST_THE_LAST_ROW[way], stays=stays)
    with pytest.raises(streamconv.InputError, match="261 rows"):
        fit_to_embedding(tokenizer, 261, allow_small=False)
    assert fit_to_embedding(tokenizer, 301, allow_small=False) is tokenizer


def test_a_token_that_only_the_class_would_add_is_left_out(tmp_path):
    files = bytes_with({"tokenizer_class": "Qwen2Tokenizer"})
    tokenizer = loaded(tmp_path, files)
    assert (tokenizer.size, json.loads(tokenizer.files(64)["tokenizer_config.json"])["unk_token"]) == (
        261,
        None,
    )
    assert "lacks <|endoftext|>" in tokenizer.notes[0]
    assert loaded(tmp_path, files, stays=True).size == 262


def test_a_sound_folder_is_copied_without_a_note(tmp_path):
    files = BYTES | {"tekken.json": b"{}", "tokenizer.model.v3": train("llama")}
    tokenizer = loaded(tmp_path, files)
    assert (tokenizer.files(64), tokenizer.notes) == (files, ())
    assert loads_in_trainers(str(tmp_path), Budget(None))


def test_a_template_file_also_goes_where_the_trainers_read_it(tmp_path, out):
    tokenizer = loaded(
        tmp_path / "given", bytes_with({"chat_template": "old"}) | {"chat_template.jinja": "new"}
    )
    assert not loads_in_trainers(str(tmp_path / "given"), Budget(None))
    fill(out, tokenizer.files(64))
    assert config_of(out, "tokenizer_config.json")["chat_template"] == "new"
    assert (out / "chat_template.jinja").read_text() == "new"
    assert loads_in_trainers(str(out), Budget(None))


def test_tekken_is_left_out_where_it_would_override_a_change(tmp_path):
    tokenizer = loaded(tmp_path, BYTES | {"tekken.json": {}, "chat_template.jinja": "own"})
    assert "tekken.json" in tokenizer.files(64)
    for changed in (tokenizer.with_templates({"default": "mine"}), tokenizer.with_padding(258)):
        assert "tekken.json" not in changed.files(64)
        assert "tekken.json is left out" in changed.notes[-1]


def test_a_tokenizer_that_both_releases_rebuild_is_copied():
    source = CASES / "add_prefix_space/hf"
    files = {name: content for name, content in contents(source).items() if "token" in name}
    assert load_tokenizer(str(source), Budget(None)).files(64) == files


def test_the_trainers_get_the_steps_where_their_release_ignores_add_prefix_space(out):
    source = CASES / "add_prefix_space/hf"
    assert not loads_in_trainers(str(source), Budget(None))
    fill(out, load_tokenizer(str(source), Budget(None), for_trainers=True).files(64))
    assert loads_in_trainers(str(out), Budget(None))
    vocab = config_of(source, "tokenizer.json")["model"]["vocab"]
    assert ids_of(out, ["a", " a"]) == [[1, vocab["a"]], [1, vocab["\u2581a"]]]


@pytest.mark.parametrize(
    ("changes", "ids"),
    [
        ({}, [[7, 3, 8], [7, 3, 8]]),
        ({"legacy": False}, [[7, 3, 8], [7, 3, 6]]),
        ({"add_prefix_space": False}, [[5, 3, 8], [5, 3, 6]]),
    ],
)
def test_a_tokenizer_that_only_release_5_loads_gets_its_steps(tmp_path, out, changes, ids):
    """The pieces are "," 3, "a" 5, "b" 6, " a" 7 and " b" 8."""
    edit(fill(tmp_path / "hf", contents(CASES / "added_punctuation/hf")) / "tokenizer_config.json", **changes)
    streamconv.convert(tmp_path / "hf", out)
    assert ids_of(out, ["a, b", "a,b"]) == ids


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"add_eos_token": True}, [1, 5, 2]),
        ({"add_eos_token": False}, [1, 5]),
        ({"add_bos_token": False, "add_eos_token": True}, [5, 2]),
    ],
)
def test_bos_and_eos_are_added_as_the_config_asks(tmp_path, out, file, options, ids):
    model = {"tokenizer.model": model_of(["\u2581", "a", "\u2581a"])}
    vocabulary = loaded(tmp_path / "plain", model).files(64)[file]
    config = {"tokenizer_class": "LlamaTokenizer", **options}
    tokenizer = loaded(tmp_path / "given", {file: vocabulary, "tokenizer_config.json": config})
    assert ids_of(fill(out, tokenizer.files(64)), ["a"]) == [ids]


@pytest.mark.parametrize("name", ["spiece.model", "qwen.tiktoken", "vocab.txt", "tokenizer.model.v99"])
def test_a_file_that_we_do_not_know_is_named(tmp_path, name):
    assert has_tokenizer([name])
    with pytest.raises(UnsupportedTokenizerError, match=name):
        loaded(tmp_path, {name: "a"})
    assert name in loaded(tmp_path, BYTES).notes[0]


def test_mistrals_name_for_a_sentencepiece_model(tmp_path, out):
    folder, texts = CASES / "mistral_finetune/consolidated", hard_texts(100)
    model = (folder / "tokenizer.model.v3").read_bytes()
    assert has_tokenizer(contents(folder))
    files = load_tokenizer(str(folder), Budget(None)).files(64)
    assert files["tokenizer.model"] == files["tokenizer.model.v3"] == model
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert ids_of(fill(out, files), texts) == processor.encode(texts, add_bos=True)
    with pytest.raises(streamconv.InputError, match="the one that is right"):
        loaded(tmp_path / "two", {"tokenizer.model.v3": model, "tokenizer.model.v7": train("llama")})


@pytest.mark.parametrize(("left", "is_rewritten"), [("a", True), ("a a", False), ("#version", False)])
def test_merges_as_pairs_become_texts_where_they_can(tmp_path, out, left, is_rewritten):
    model = {"type": "BPE", "vocab": {left: 0, "b": 1, left + "b": 2}, "merges": [[left, "b"]]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    tokenizer = loaded(
        tmp_path / "given", {"tokenizer.json": {"model": model}, "tokenizer_config.json": config}
    )
    assert not loads_in_trainers(str(tmp_path / "given"), Budget(None))
    written = config_of(fill(out, tokenizer.files(64)), "tokenizer.json")["model"]
    assert written == (model | {"merges": ["a b"]} if is_rewritten else model)
    assert loads_in_trainers(str(out), Budget(None)) == is_rewritten == (not tokenizer.notes)


def test_the_digest_covers_every_piece_in_whichever_file(tmp_path):
    pieces = many_pieces(5000)
    ours = loaded(tmp_path / "model", {"tokenizer.model": model_of(pieces)})
    document = json.loads(ours.files(64)["tokenizer.json"])
    document["model"]["vocab"] = dict(sorted(document["model"]["vocab"].items()))
    assert loaded(tmp_path / "json", {"tokenizer.json": document}).vocabulary.digest == ours.vocabulary.digest
    swapped = loaded(tmp_path / "swapped", {"tokenizer.model": model_of(pieces[:-2] + pieces[:-3:-1])})
    assert swapped.vocabulary.digest != ours.vocabulary.digest


def test_any_added_token_can_pad_and_no_other(tmp_path):
    files = {"tokenizer.model": train("llama"), "added_tokens.json": {"<new>": 1200}}
    tokenizer = loaded(tmp_path / "given", files)
    for id, text in ((0, "<unk>"), (1200, "<new>"), (None, None)):
        padded = tokenizer.with_padding(2).with_padding(id)
        assert json.loads(padded.files(64)["tokenizer_config.json"])["pad_token"] == text
        assert loaded(tmp_path / str(id), padded.files(64)).roles["pad_token"] == id
    for id in (3, 1199, 1201):
        with pytest.raises(streamconv.InputError, match="changes the text's ids"):
            tokenizer.with_padding(id)


def test_tokens_that_only_the_config_names_keep_their_ids_under_other_padding(tmp_path):
    tokenizer = loaded(tmp_path / "one", bytes_with({"pad_token": "<a>"}))
    assert loaded(tmp_path / "out", tokenizer.with_padding(None).files(64)).added[261] == "<a>"
    tokenizer = loaded(tmp_path / "two", bytes_with({"additional_special_tokens": ["<a>", "<b>"]}))
    with pytest.raises(streamconv.InputError, match="would change the ids"):
        tokenizer.with_padding(262)


STAYING = {
    "marked": {name: codecs.BOM_UTF8 + content for name, content in BYTES.items()},
    "templates": BYTES | {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"},
    "llama's class": contents(CASES / "spm_folder"),
    "no config": {
        "tokenizer.model": SAMPLE.read_bytes(),
        "added_tokens.json": {},
        "special_tokens_map.json": {"pad_token": "<unk>"},
    },
}


@pytest.mark.parametrize("kind", STAYING)
def test_a_tokenizer_that_stays_keeps_every_byte(tmp_path, kind):
    files = loaded(tmp_path, STAYING[kind], stays=True).files(64)
    assert contents(tmp_path).items() <= files.items()
    added = {"tokenizer.json", "tokenizer_config.json"} if kind == "no config" else set()
    assert files.keys() - STAYING[kind].keys() == added


def test_a_reward_model_from_transformers_keeps_padding_with_eos(tmp_path, out):
    streamconv.convert(DATA / "reward", tmp_path / "hf", settings={"eos_token_id": 2})
    edit(tmp_path / "hf/config.json", pad_token_id=2)
    streamconv.convert(tmp_path / "hf", out)
    assert config_of(out)["pad_token_id"] == 2
