"""Tokenizers, against sentencepiece and through AutoTokenizer."""

import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2

import streamconv
from streamconv.tokenizer.charsmap import read_charsmap
from streamconv.tokenizer.spm_model import parse_spm_model
from tests.support import DATA, ROOT, TOOLS, config_of, contents
from tests.support.checkpoints import HEADS, random_params, save
from tests.support.spm import KINDS, hard_texts, train

SAMPLE = DATA / "sample/tokenizer.model"
TEXTS = hard_texts(3000)
TEMPLATE = "{% for m in messages %}[INST] {{ m.content }} ä\n[/INST]{% endfor %}"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("source") / "model", random_params(vocab=33_000, hidden=4, layers=1))


def convert_with(source, model, folder):
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model)
    streamconv.convert(source, folder, tokenizer=folder / "tokenizer.model", settings=HEADS)
    return folder


@pytest.fixture(scope="module")
def folders(source, tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    models = {kind: train(kind) for kind in KINDS} | {"sample": SAMPLE.read_bytes()}
    return [convert_with(source, model, root / kind) for kind, model in models.items()]


def assert_exact(python, folders):
    command = [python, ROOT / "tests/support/probe_tokenizer.py", *folders]
    report = json.loads(
        subprocess.run(command, input=json.dumps(TEXTS), text=True, stdout=subprocess.PIPE).stdout
    )
    for folder in folders:
        processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        controls = [processor.id_to_piece(id) for id in range(20) if processor.is_control(id)]
        for text, ids, decoded in zip(TEXTS, *report[str(folder)], strict=True):
            if any(piece in text for piece in controls):  # Chat templates need these to be read from text.
                continue
            assert ids == processor.encode(text, add_bos=True), (folder.name, ascii(text))
            if (
                processor.unk_id() not in ids
            ):  # sentencepiece shows a mark for it, where transformers skips it.
                assert decoded == processor.decode(ids), (folder.name, ascii(text))
    return report


def test_ids_and_decoding_are_sentencepieces(folders):
    assert_exact(sys.executable, folders)


@pytest.mark.full
@pytest.mark.parametrize(("environment", "version"), [("transformers4", "4.57."), ("transformers5", "5.")])
def test_also_on_real_vocabularies_and_without_protobuf(source, folders, tmp_path, environment, version):
    real = [
        convert_with(source, (TOOLS / "mistral/mistral_common/data" / name).read_bytes(), tmp_path / name)
        for name in ("tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3")
    ]
    report = assert_exact(TOOLS / environment / "bin/python", folders + real)
    assert report["version"].startswith(version)
    assert not report["has_protobuf"]


def test_every_rule_of_the_character_map_normalizes_alike(folders):
    ours = tokenizers.Tokenizer.from_file(str(folders[-1] / "tokenizer.json")).normalizer
    processor = sentencepiece.SentencePieceProcessor(str(SAMPLE))
    rules = [text for text, _ in read_charsmap(parse_spm_model(SAMPLE.read_bytes(), "").charsmap).rules()]
    assert len(rules) > 200_000
    for start in range(0, len(rules), 500):
        text = "".join(rules[start : start + 500])
        assert ours.normalize_str(text) == processor.normalize(text)


def test_our_reader_agrees_with_protobuf():
    proto = sentencepiece_model_pb2.ModelProto.FromString(SAMPLE.read_bytes())
    model = parse_spm_model(SAMPLE.read_bytes(), "")
    assert model.pieces == [(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    assert model.charsmap == proto.normalizer_spec.precompiled_charsmap


def test_bos_and_eos_come_from_the_tokenizer(source, folders):
    folder = next(folder for folder in folders if folder.name == "other_ids")
    assert (config_of(folder)["bos_token_id"], config_of(folder)["eos_token_id"]) == (2, 1)
    assert transformers.AutoTokenizer.from_pretrained(folder).pad_token_id == 0
    streamconv.verify(source, folder)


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
    cli("convert", source, out, "--set=head_dim=4", "--tokenizer", tmp_path / "spm").refused(
        "exactly", reason
    )
    assert not out.exists()


def test_custom_rules_are_refused(cli, source, tmp_path, out):
    (tmp_path / "rules.tsv").write_text("61 62\t63\n")
    (tmp_path / "spm").write_bytes(train("ahma", normalization_rule_tsv=str(tmp_path / "rules.tsv")))
    cli("convert", source, out, "--set=head_dim=4", "--tokenizer", tmp_path / "spm").refused("rules")


def test_a_tokenizer_larger_than_the_embedding(cli, folders, out):
    for tokenizer in (folders[0], folders[0] / "tokenizer.model", folders[0] / "tokenizer.json"):
        cli("convert", DATA / "gqa", out, "--tokenizer", tokenizer).refused("1,200 tokens", "448 rows")
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "Llama 3"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("tokenizer.model", SAMPLE.read_bytes()[:5000], "not a sound"),
        ("tokenizer.json", b'{"model": {}}', "not a sound"),
        ("tokenizer.json", b'{"model": {"type": "bpe", "vocab": {"a": 0}}}', "not a sound"),
        (
            "tokenizer.json",
            b'{"model": {"vocab": {"a": NaN}}, "added_tokens": [{"content": "a", "id": 0}]}',
            "not a sound",
        ),
    ],
    ids=range(6),
)
def test_wrong_tokenizer_files(cli, tmp_path, out, name, content, message):
    (tmp_path / name).write_bytes(content)
    cli("convert", DATA / "gqa", out, "--tokenizer", tmp_path / name).refused(message)


@pytest.fixture
def llama3_style(tmp_path):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(TEXTS[:200], vocab_size=300, show_progress=False)
    backend.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
    )
    tokenizer.chat_template = "old"
    tokenizer.save_pretrained(tmp_path / "llama3")
    return tmp_path / "llama3"


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
def test_a_hugging_face_tokenizer_is_carried_over(llama3_style, out, given):
    files = contents(llama3_style)
    (llama3_style / "config.json").write_text("{}")
    streamconv.convert(DATA / "gqa", out, tokenizer=llama3_style / given)
    assert files.items() <= contents(out).items()
    assert (config_of(out)["bos_token_id"], config_of(out)["eos_token_id"]) == (300, 302)
    scored, theirs = streamconv.score(out, text="hello"), transformers.AutoTokenizer.from_pretrained(out)
    assert scored.tokens == 1 + len(theirs.encode("hello", add_special_tokens=False))
    assert all(token.piece == theirs.convert_ids_to_tokens(token.id) for token in scored.next_tokens)


def test_a_lone_tokenizer_json_with_a_byte_order_mark(llama3_style, tmp_path, out):
    (tmp_path / "mine.JSON").write_text((llama3_style / "tokenizer.json").read_text(), encoding="utf-8-sig")
    streamconv.convert(DATA / "gqa", out, tokenizer=tmp_path / "mine.JSON")
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (out, llama3_style))
    assert ours(TEXTS[:100])["input_ids"] == theirs(TEXTS[:100])["input_ids"]
    assert (ours.bos_token_id, ours.eos_token_id) == (300, 301) == (300, config_of(out)["eos_token_id"])


@pytest.mark.parametrize("carried", [False, True])
def test_a_chat_template_as_windows_saves_it(llama3_style, tmp_path, out, carried):
    template = tmp_path / "template"
    template.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    streamconv.convert(
        DATA / "gqa", out, tokenizer=llama3_style if carried else SAMPLE, chat_template=template
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.apply_chat_template([{"content": "hi"}], tokenize=False) == "[INST] hi ä\n[/INST]"


def test_a_new_tokenizer_leaves_nothing_of_the_old(llama3_style, tmp_path, out):
    shutil.copytree(llama3_style, out)
    with pytest.raises(streamconv.InputError, match="--overwrite"):
        streamconv.convert(DATA / "gqa", out, tokenizer=SAMPLE)
    streamconv.convert(DATA / "gqa", out, tokenizer=SAMPLE, overwrite=True)
    streamconv.convert(DATA / "gqa", tmp_path / "fresh", tokenizer=SAMPLE)
    assert contents(out) == contents(tmp_path / "fresh")
