"""Tokenizers, against sentencepiece and through AutoTokenizer."""

import json
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2

import streamconv
from streamconv.basics.memory import Budget
from streamconv.tokenizer import fit_to_embedding, load_tokenizer
from streamconv.tokenizer.charsmap import read_charsmap
from streamconv.tokenizer.spm_model import parse_spm_model
from tests.support import CASES, DATA, ROOT, TOOLS, config_of, contents, edit, fill
from tests.support.checkpoints import SETTINGS, random_params, save
from tests.support.spm import KINDS, hard_texts, train

SAMPLE = DATA / "sample/tokenizer.model"
TEXTS = hard_texts(3000)
TEMPLATE = "{% for m in messages %}[INST] {{ m.content }} ä\n[/INST]{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("source") / "model", random_params(vocab=33_000, hidden=4, layers=1))


def convert_with(source, model, folder):
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model)
    streamconv.convert(
        source, folder, tokenizer=folder / "tokenizer.model", settings=SETTINGS, allow_small_tokenizer=True
    )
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
    assert list(zip(model.pieces, model.scores, model.kinds, strict=True)) == [
        (piece.piece, piece.score, piece.type) for piece in proto.pieces
    ]
    assert model.charsmap == proto.normalizer_spec.precompiled_charsmap


def test_bos_and_eos_come_from_the_tokenizer(source, folders):
    folder = next(folder for folder in folders if folder.name == "other_ids")
    assert (config_of(folder)["bos_token_id"], config_of(folder)["eos_token_id"]) == (2, 1)
    assert transformers.AutoTokenizer.from_pretrained(folder).pad_token_id == 0
    streamconv.verify(source, folder)


@pytest.fixture
def llama3_style(tmp_path):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(TEXTS[:200], vocab_size=300, show_progress=False)
    backend.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
    )
    tokenizer.chat_template = "old<|eot_id|>"
    tokenizer.save_pretrained(tmp_path / "llama3")
    return tmp_path / "llama3"


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
def test_a_hugging_face_tokenizer_is_carried_over(llama3_style, out, given):
    files = contents(llama3_style)
    del files["tokenizer_config.json"]  # It gets a class that transformers 4 knows.
    merges = json.loads(files.pop("tokenizer.json"))["model"]["merges"]
    (llama3_style / "config.json").write_text("{}")
    streamconv.convert(DATA / "gqa", out, tokenizer=llama3_style / given)
    assert files.items() <= contents(out).items()
    assert config_of(out, "tokenizer.json")["model"]["merges"] == [" ".join(pair) for pair in merges]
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
    assert (
        tokenizer.apply_chat_template([{"content": "hi"}], tokenize=False)
        == "[INST] hi ä\n[/INST]" + tokenizer.eos_token
    )


MISTRAL_V3 = TOOLS / "mistral/mistral_common/data/mistral_instruct_tokenizer_240323.model.v3"
ENVIRONMENTS = [TOOLS / "transformers4/bin/python", TOOLS / "transformers5/bin/python"]


def probe(python, script, texts, *folders):
    command = [python, ROOT / "tests/support" / script, *folders]
    return json.loads(
        subprocess.run(command, input=json.dumps(texts), text=True, stdout=subprocess.PIPE).stdout
    )


def test_tokenizers_1_gives_the_same_ids_and_score_runs_under_it(folders, out):
    python, texts = TOOLS / "tokenizers1/bin/python", [text for text in TEXTS if "<s>" not in text]
    report = probe(python, "probe_tokenizers.py", texts, *folders)
    assert report["version"].startswith("1.")
    for folder in folders:
        processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        assert report[str(folder)] == processor.encode(texts, add_bos=True), folder.name
    streamconv.convert(DATA / "gqa", out, tokenizer=CASES / "pad_token")
    scored = subprocess.run(
        [python, "-m", "streamconv", "score", out, "--json"], check=True, stdout=subprocess.PIPE
    )
    assert json.loads(scored.stdout)["loss"] == pytest.approx(streamconv.score(out).loss)


@pytest.mark.parametrize("python", ENVIRONMENTS)
def test_folders_with_only_a_sentencepiece_model(tmp_path, python):
    empty = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "")
    easylms = {
        "tokenizer_config.json": empty | {"tokenizer_class": "LlamaTokenizer"},
        "special_tokens_map.json": {},
    }
    for name, folder in {
        "a": CASES / "spm_folder",
        "b": fill(tmp_path / "b0", contents(CASES / "spm_folder") | easylms),
    }.items():
        streamconv.convert(DATA / "sample", tmp_path / name, tokenizer=folder)
        assert config_of(tmp_path / name)["eos_token_id"] == 2
    assert not assert_exact(python, [tmp_path / "a", tmp_path / "b"])["has_protobuf"]


@pytest.mark.parametrize("python", ENVIRONMENTS)
def test_what_a_folder_says_beside_its_model_arrives(source, tmp_path, python):
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": False,
        "add_eos_token": True,
        "legacy": False,
    }
    extras = {
        "added_tokens.json": {"<pad>": 1200, "<new>": 1201},
        "special_tokens_map.json": {"pad_token": "<pad>"},
    }
    texts, wanted = [text for text in TEXTS[:600] if "<s>" not in text], {}
    for kind in ("llama", "ahma"):
        folder = fill(
            tmp_path / f"{kind}0", {"tokenizer.model": train(kind), "tokenizer_config.json": config, **extras}
        )
        streamconv.convert(
            source, tmp_path / kind, tokenizer=folder, settings=SETTINGS, allow_small_tokenizer=True
        )
        processor = sentencepiece.SentencePieceProcessor(model_proto=train(kind))
        wanted[str(tmp_path / kind)] = [
            *processor.encode(texts, add_eos=True),
            [1201, processor["T"], 1200, 2],
        ]
    report = probe(python, "probe_tokenizer.py", [*texts, "<new>T<pad>"], *wanted)
    assert {folder: report[folder][0] for folder in wanted} == wanted


@pytest.mark.parametrize("python", ENVIRONMENTS)
def test_a_tokenizer_json_under_llamas_class_keeps_its_normalizer_and_gets_the_configs_flags(
    folders, tmp_path, out, python
):
    files = {name: content for name, content in contents(folders[-1]).items() if name.startswith("tokenizer")}
    folder = fill(tmp_path / "given", files)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_eos_token=True)
    streamconv.convert(DATA / "sample", out, tokenizer=folder)
    wanted = sentencepiece.SentencePieceProcessor(str(SAMPLE)).encode(TEXTS[:300], add_bos=True, add_eos=True)
    assert probe(python, "probe_tokenizer.py", TEXTS[:300], out)[str(out)][0] == wanted


def test_mistrals_instruction_format(source, out):
    options = {"tokenizer": MISTRAL_V3, "chat_template": CASES / "control_space/template.jinja"}
    streamconv.convert(source, out, settings=SETTINGS | {"eos_token_id": 2}, **options)
    chat = [{"role": "user", "content": "Hello there"}]
    ids = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chat)["input_ids"]
    assert ids == [1, 3, 23325, *sentencepiece.SentencePieceProcessor(str(MISTRAL_V3)).encode("there"), 4]
    assert config_of(out)["eos_token_id"] == 2


def test_named_templates_arrive(llama3_style, out):
    fill(llama3_style, {"additional_chat_templates/tool_use.jinja": "tools<|eot_id|>"})
    streamconv.convert(DATA / "gqa", out, tokenizer=llama3_style)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (out, llama3_style))
    assert (
        ours.chat_template
        == theirs.chat_template
        == {"default": "old<|eot_id|>", "tool_use": "tools<|eot_id|>"}
    )


def test_a_vocabulary_with_merges_as_gptj_has(tmp_path, out):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        TEXTS[:200], vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False
    )
    backend.save_model(str(tmp_path))
    streamconv.convert(DATA / "gqa", out, tokenizer=tmp_path)
    ours = transformers.AutoTokenizer.from_pretrained(out)
    assert ours(TEXTS[:100])["input_ids"] == [backend.encode(text).ids for text in TEXTS[:100]]
    assert ours.eos_token_id == config_of(out)["eos_token_id"] == 0


@pytest.mark.parametrize("python", ENVIRONMENTS)
def test_ordinary_folders_load_in_both_releases(llama3_style, tmp_path, python):
    """Classes that some release lacks, and padding tokens past the embedding's last row."""
    theirs = transformers.AutoTokenizer.from_pretrained(llama3_style)
    theirs.add_special_tokens({"extra_special_tokens": ["<|tool|>"]})
    theirs.save_pretrained(tmp_path / "saved by 5")
    assert (
        config_of(tmp_path / "saved by 5", "tokenizer_config.json")["tokenizer_class"] == "TokenizersBackend"
    )
    wanted, special = theirs(TEXTS[:100])["input_ids"], sorted(theirs.all_special_ids)
    fill(tmp_path / "olmo", contents(tmp_path / "saved by 5"))
    own_code = {"AutoTokenizer": ["tokenization_olmo_fast.OLMoTokenizerFast"] * 2}
    edit(tmp_path / "olmo/tokenizer_config.json", tokenizer_class="OLMoTokenizer", auto_map=own_code)
    theirs.add_special_tokens({"pad_token": "<pad>"})
    theirs(["a", "b c"], padding=True)  # This leaves the padding's id in tokenizer.json too.
    theirs.save_pretrained(tmp_path / "padded")
    llama1 = CASES / "llama1_tokenizer_class/hf"
    named = {"added_tokens.json": {"<pad>": 1200}, "special_tokens_map.json": {"pad_token": "<pad>"}}
    fill(tmp_path / "llama2", {"tokenizer.model": train("llama"), **named})
    rows = {tmp_path / name: 304 for name in ("saved by 5", "olmo", "padded")}
    rows |= {tmp_path / "llama2": 1200, llama1: config_of(llama1)["vocab_size"]}

    outputs = {}
    for number, (given, vocab) in enumerate(rows.items()):
        fitted = fit_to_embedding(load_tokenizer(str(given), Budget(None)), vocab, allow_small=False)
        files = fitted.files(64) | {"config.json": {"model_type": "llama"}}
        outputs[given] = str(fill(tmp_path / str(number), files))
    report = probe(python, "probe_tokenizer.py", [*TEXTS[:100], "<pad>"], *outputs.values())
    for given, output in outputs.items():
        (*ids, pad_as_text), details = report[output][0], report["details"][output]
        assert details["size"] <= rows[given]
        assert max(map(max, [pad_as_text, *details["padded"]["input_ids"]])) < rows[given]
        assert sorted(details["padded"]) == ["attention_mask", "input_ids"]
        if (given / "tokenizer.model").exists():
            processor = sentencepiece.SentencePieceProcessor(str(given / "tokenizer.model"))
            assert ids == processor.encode(TEXTS[:100], add_bos=True)
        else:
            assert (ids, sorted(details["special"])) == (wanted, special)
    for name in ("padded", "llama2"):
        short, long = report["details"][outputs[tmp_path / name]]["padded"]["input_ids"]
        assert len(short) == len(long)


@pytest.mark.parametrize("kind", ["llama", "ahma", "nfkc"])
def test_a_chat_template_gives_sentencepieces_ids(tmp_path, out, kind):
    turns = (
        "{% for m in messages %}{{ bos_token }}[INST] {{ m.content }} [/INST]{{ eos_token }} {% endfor %}end"
    )
    tokenizer = load_tokenizer(str(fill(tmp_path / "given", {"tokenizer.model": train(kind)})), Budget(None))
    fill(out, tokenizer.with_templates({"default": turns}).files(64))
    ids = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template([{"content": "The wolf"}])[
        "input_ids"
    ]
    encode = sentencepiece.SentencePieceProcessor(model_proto=train(kind)).encode
    assert ids == [1, *encode("[INST] The wolf [/INST]"), 2, *encode("end")]
