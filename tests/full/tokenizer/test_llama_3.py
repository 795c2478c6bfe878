"""Meta's real Llama 3 tokenizer, against tiktoken under Meta's own code."""

import codecs
import importlib
import json
import random
import re
import sys

import pytest

import streamconv
from streamconv.basics.memory import Budget
from streamconv.tokenizer import UnsupportedTokenizerError, load_tokenizer
from streamconv.tokenizer.text import with_tokenizer_json
from tests.full.tokenizer.test_real_tokenizers import refusals_until_it_works
from tests.full.tokenizer.test_tokenizers import probe
from tests.support import TOOLS, config_of, contents, fill
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, save
from tests.support.probe_tokenizers import ids_of
from tests.support.spm import hard_texts

PACKAGE = TOOLS / "llama-models/llama_models"
FILE = PACKAGE / "llama3/tokenizer.model"


@pytest.fixture(scope="module")
def metas():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PACKAGE.parent)
        return importlib.import_module("llama_models.llama3.tokenizer").Tokenizer(FILE)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama3")
    source = save(root / "model", random_params(vocab=128_256, hidden=4, layers=1))
    streamconv.convert(source, root / "hf", tokenizer=FILE, settings=SETTINGS | {"rope_scaling": None})
    return root / "hf"


def encoded(metas, texts):
    return [metas.encode(text, bos=True, eos=False, allowed_special="all") for text in texts]


@pytest.mark.parametrize("release", ["4.41", "4", "5"])
def test_ids_and_decoding_are_tiktokens(metas, converted, release):
    runs = [character * count for character in " a-=*0\n" for count in range(1, 150)]
    named = " a ".join(text for text in metas.special_tokens if not re.search("reserved|step_id|image", text))
    texts = [*hard_texts(3000), *runs, "I'M he'S it'\u017f we'LL", named]
    report = probe(TOOLS / f"transformers{release}/bin/python", "probe_tokenizer.py", texts, converted)
    ids, decoded = report[str(converted)]
    assert ids == encoded(metas, texts)
    assert decoded[:-1] == texts[:-1]


def test_every_token_merges_as_in_tiktoken(metas, converted):
    """Joined to others, since a token on its own is looked up whole."""
    tokens = [metas.decode([id]) for id in range(128_000)]
    random.Random(0).shuffle(tokens)
    texts = ["".join(tokens[start : start + 50]) for start in range(0, len(tokens), 50)]
    texts.append("".join(f"{token}q\n" for token in tokens)[:390_000])  # Meta's code cuts longer ones.
    assert ids_of(converted, texts) == encoded(metas, texts)


def test_the_folder_stops_where_meta_does_and_verifies(metas, converted):
    generation = config_of(converted, "generation_config.json")
    assert (generation["bos_token_id"], generation["eos_token_id"]) == (metas.bos_id, metas.stop_tokens)
    assert "tokenizer.model" not in contents(converted)
    streamconv.verify(converted.parent / "model", converted, tokenizer=FILE)


def test_score_reads_text_with_it(metas, converted):
    short, long = "The wolf's 1234 ﬁne.\n\n", "".join(hard_texts(3000)) + "1" * 9000 + "." * 9000
    wanted = streamconv.score(converted, ids=encoded(metas, [short])[0])
    assert streamconv.score(converted, text=short).loss == wanted.loss
    assert list(with_tokenizer_json(str(converted), long, Budget(2**30)).ids) == metas.model.encode(long)


def test_params_json_decides_the_names_of_the_special_tokens(tmp_path):
    def load(params, name=""):
        folder = fill(tmp_path, {"tokenizer.model": FILE.read_bytes(), "params.json": params})
        return load_tokenizer(str(folder / name), Budget(None))

    # transformers' converter has the names with which each release was published.
    converter = TOOLS / "llama-converter/transformers/models/llama/convert_llama_weights_to_hf.py"
    table = converter.read_text().partition("DEFAULT_LLAMA_SPECIAL_TOKENS = ")[2].partition("\n}\n")[0]
    first = load({"dim": 4096}, "tokenizer.model")
    assert list(first.added.values()) == eval(table + "}")["3"]
    assert (first.listed_ends, first.notes) == ([128_001, 128_009], ())
    later = load({"dim": 4096, "use_scaled_rope": True})
    assert (list(later.added.values()), later.notes) == (eval(table + "}")["3.1"], ())
    assert later.special["<|reserved_special_token_3|>"] == 128_011


def test_the_file_as_windows_saves_it_and_without_params_json(converted, tmp_path):
    fill(tmp_path, {"tokenizer.model": codecs.BOM_UTF8 + FILE.read_bytes().replace(b"\n", b"\r\n")})
    tokenizer = load_tokenizer(str(tmp_path), Budget(None))
    assert json.loads(tokenizer.files(64)["tokenizer.json"]) == config_of(converted, "tokenizer.json")
    assert "params.json" in tokenizer.notes[0]


def test_any_other_tiktoken_file_is_refused(tmp_path):
    fill(tmp_path, {"tokenizer.model": FILE.read_bytes()[:-40]})
    for other in (tmp_path, PACKAGE / "llama4/tokenizer.model"):
        with pytest.raises(UnsupportedTokenizerError, match="not that of Meta's Llama 3"):
            load_tokenizer(str(other), Budget(None))


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")
def test_it_keeps_to_the_budget(converted, out):
    converting = [
        "convert",
        converted.parent / "model",
        out,
        *FLAGS,
        "--set=rope_scaling=null",
        "--tokenizer",
        FILE,
    ]
    assert refusals_until_it_works(sys.executable, *converting) <= 1
    assert refusals_until_it_works(sys.executable, "score", out, "--text", "The wolf") <= 2
