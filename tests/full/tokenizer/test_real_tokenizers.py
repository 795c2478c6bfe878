"""Real embeddings against real tokenizers, and the memory that a tokenizer of Gemma's size takes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import streamconv
from streamconv.basics.dtypes import DType
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import MIB
from streamconv.formats.views import Extent, View, Weight
from streamconv.storage import open_file
from streamconv.tokenizer import load_tokenizer
from streamconv.weights.embedding_signs import refuse_foreign_tokenizer
from tests.support import TOOLS, fill
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, save
from tests.support.spm import many_pieces, model_of

EMBEDDINGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.embed_tokens.weight",
    "openai-community/gpt2": "wte.weight",
}


def published(name):
    return Path(
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])
    )


def embedding_of(name):
    file = open_file(str(published(name) / "model.safetensors"))
    length = int.from_bytes(file.read(0, 8), "little")
    entry = json.loads(file.read(8, length))[EMBEDDINGS[name]]
    (start, end), (rows, columns) = entry["data_offsets"], entry["shape"]
    extents = (Extent(8 + length + start, end - start),)
    return Weight("embedding", View(file, DType[entry["dtype"]], extents, rows, columns, columns))


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_real_embedding_accepts_only_its_own_tokenizer(name):
    embedding, mistrals = embedding_of(name), TOOLS / "mistral/mistral_common/data/tokenizer.model.v1"
    refuse_foreign_tokenizer(embedding, load_tokenizer(str(published(name)), Budget(None)))
    for other in (mistrals, *(published(other) for other in EMBEDDINGS if other != name)):
        with pytest.raises(streamconv.InputError, match="another model"):
            refuse_foreign_tokenizer(embedding, load_tokenizer(str(other), Budget(None)))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A checkpoint, and its folder with each form of a tokenizer of 256,000 tokens."""
    root = tmp_path_factory.mktemp("large")
    source = save(root / "model", random_params(vocab=256_000, hidden=4, layers=1))
    model = model_of(many_pieces(256_000))
    files = load_tokenizer(str(fill(root / "sentencepiece", {"tokenizer.model": model})), Budget(None)).files(
        64
    )
    document = json.loads(files["tokenizer.json"])
    document["model"]["merges"] = [merge.split(" ") for merge in document["model"]["merges"]]
    forms = {
        "sentencepiece": {"tokenizer.model": model},
        "merges as text": {"tokenizer.json": files["tokenizer.json"]},
        "merges as pairs": {"tokenizer.json": json.dumps(document, indent=1, ensure_ascii=False)},
    }
    for form, tokenizer in forms.items():
        streamconv.convert(source, root / form, settings=SETTINGS | {"bos_token_id": 1}, overwrite=True)
        fill(root / form, tokenizer)
    return root


def refusals_until_it_works(python, *args):
    """Starts at 64 MiB, and follows the budget that each refusal names. None may be exceeded."""
    program = (
        "import atexit, sys; from streamconv.basics import system; from streamconv.cli.main import main\n"
    )
    program += "atexit.register(lambda: print(system.process_memory().peak)); sys.exit(main())"
    budget = 64
    for refusals in range(4):
        command = [python, "-c", program, *args, "--quiet", f"--max-memory={budget}MiB"]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert int(finished.stdout.split()[-1]) <= budget * MIB
        if finished.returncode == 0:
            return refusals
        assert finished.returncode == 2, finished.stderr
        budget = int(re.findall(r"(\d+) ?MiB", finished.stderr)[-1])
    raise AssertionError(finished.stderr)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")
@pytest.mark.parametrize("form", ["sentencepiece", "merges as text", "merges as pairs"])
def test_a_refusal_for_memory_names_a_budget_that_works(large, out, form):
    """The first refusal may come before the file is read, and only the file tells how much is needed."""
    converting = ["convert", large / "model", out, *FLAGS, "--tokenizer", large / form]
    assert refusals_until_it_works(sys.executable, *converting) in (1, 2)
    for python in (sys.executable, TOOLS / "tokenizers1/bin/python"):
        assert refusals_until_it_works(python, "score", large / form, "--text", "abc abc") in (1, 2)
