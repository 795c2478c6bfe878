"""A tokenizer against made-up embeddings. tests/full/tokenizer/test_real_tokenizers.py has real ones."""

import itertools
import string

import numpy as np
import pytest

from streamconv import InputError, convert
from streamconv.basics.dtypes import DType
from streamconv.basics.memory import Budget
from streamconv.formats.views import Extent, View, Weight
from streamconv.storage import open_file
from streamconv.tokenizer import load_tokenizer
from streamconv.weights.embedding_signs import refuse_foreign_tokenizer
from tests.support import fill
from tests.support.checkpoints import FLAGS, random_params, save
from tests.support.faulty_server import faulty_server
from tests.support.meta import random_model, write_meta

WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=2)][:600]
PIECES = [f"Ġ{word}" for word in WORDS] + [f"Ġ{word.capitalize()}" for word in WORDS]
ROWS, WIDTH = len(PIECES), 256


def order(seed):
    return np.random.default_rng(seed).permutation(len(PIECES))


def tokenizer_of(folder, seed, pieces=PIECES):
    vocab = {pieces[index]: id for id, index in enumerate(order(seed))}
    fill(folder, {"tokenizer.json": {"model": {"type": "BPE", "vocab": vocab, "merges": []}}})
    return load_tokenizer(str(folder), Budget(None))


def noise(rows=ROWS, columns=WIDTH, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns))


def trained():
    """In the order of PIECES. Both forms of a word share half of their variance."""
    return 0.02 * (np.tile(noise(len(WORDS), seed=1), (2, 1)) + noise()) + 0.1


def embedding_of(path, rows, transposed=False):
    """With the ids of the tokenizer of seed 0."""
    stored = rows[order(0)].T if transposed else rows[order(0)]
    path.write_bytes(stored.astype("<f4").tobytes())
    file = open_file(str(path))
    return Weight(
        "wte", View(file, DType.F32, (Extent(0, file.size),), *stored.shape, stored.shape[1]), transposed
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_trained_rows_accept_their_own_tokenizer_and_refuse_another(tmp_path, transposed):
    embedding = embedding_of(tmp_path / "wte", trained(), transposed)
    refuse_foreign_tokenizer(embedding, tokenizer_of(tmp_path / "own", 0))
    with pytest.raises(InputError, match=r"another model.*--no-weight-check"):
        refuse_foreign_tokenizer(embedding, tokenizer_of(tmp_path / "other", 1))


def test_convert_stops_for_a_foreign_tokenizer_unless_told_not_to(cli, tmp_path, out):
    params = random_params(vocab=ROWS, hidden=WIDTH, layers=1)
    source = save(
        tmp_path / "model", params | {"transformer/wte/embedding": trained()[order(0)].astype("f2")}
    )
    own, other = (tokenizer_of(tmp_path / str(seed), seed).name for seed in (0, 1))
    cli("convert", source, out, *FLAGS, "--tokenizer", other).refused("another model", "--no-weight-check")
    assert not out.exists()
    assert cli("convert", source, out, *FLAGS, "--tokenizer", other, "--no-weight-check").code == 0
    assert cli("convert", source, tmp_path / "right", *FLAGS, "--tokenizer", own).code == 0


def test_an_embedding_that_is_cut_across_metas_files(tmp_path, out):
    tensors, params = random_model(dim=WIDTH, layers=1, vocab=ROWS, dtype=np.float16)
    tensors["tok_embeddings.weight"] = trained()[order(0)].astype("f2")
    source = write_meta(tmp_path / "meta", tensors, params, count=2)
    with pytest.raises(InputError, match="another model"):
        convert(source, out, tokenizer=tokenizer_of(tmp_path / "other", 1).name)
    convert(source, out, tokenizer=tokenizer_of(tmp_path / "own", 0).name)


def test_the_right_tokenizer_costs_a_server_few_requests(tmp_path):
    rows = np.tile(trained()[order(0)].astype("f2"), 16)  # As wide as a 7B model's.
    with faulty_server({"wte": rows.tobytes()}) as server:
        file = open_file(f"{server.url}/wte")
        view = View(file, DType.F16, (Extent(0, file.size),), *rows.shape, rows.shape[1])
        refuse_foreign_tokenizer(Weight("wte", view), tokenizer_of(tmp_path, 0))
        assert 1 < len(server.requests) < 10
        assert sum(request.end - request.start for request in server.requests) < file.size / 3


def without_capitals():
    """As from a text in lower case: words have close relatives, and the capitals were never seen."""
    words = np.repeat(noise(len(WORDS) // 2, seed=1), 2, axis=0) + noise(len(WORDS), seed=2)
    return np.vstack([words, noise(len(WORDS), seed=3)])


SILENT = {
    "untrained": noise,
    "barely trained": lambda: noise(columns=8) @ noise(8, seed=1) + noise(seed=2),
    "heavy tails": lambda: np.random.default_rng(0).standard_t(2, noise().shape),
    "copied rows": lambda: np.repeat(noise(len(WORDS)), 2, axis=0),
    "without capitals": without_capitals,
    "zeros": lambda: 0 * noise(),
    "not finite": lambda: np.inf * noise(),
}


@pytest.mark.parametrize("kind", SILENT)
def test_rows_that_never_learned_the_pairs_make_no_claim(tmp_path, kind):
    embedding = embedding_of(tmp_path / "wte", SILENT[kind]())
    assert refuse_foreign_tokenizer(embedding, tokenizer_of(tmp_path / "own", 0)) is None


def test_too_few_pairs_make_no_claim(tmp_path):
    pieces = PIECES[: len(WORDS) + 40] + [f"Ġ{number}" for number in range(len(WORDS) - 40)]
    embedding = embedding_of(tmp_path / "wte", trained())
    assert refuse_foreign_tokenizer(embedding, tokenizer_of(tmp_path / "other", 1, pieces)) is None
