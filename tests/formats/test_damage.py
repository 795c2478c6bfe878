"""Cut, mutated and oversized files end in one of our errors, and never in anything else."""

import pickle
import random
import tracemalloc

import msgpack
import numpy as np
import pytest

import streamconv
from streamconv import InputError
from streamconv.formats import checkpoint, pickle_data
from tests.support import DATA, checkpoints
from tests.support.checkpoints import EPS_AND_THETA, random_params, record, save
from tests.support.parsers import BUDGET, PARSERS, MemoryFile, seeds

TINY = {"vocab": 3, "hidden": 2, "ffn": 2, "layers": 1, "heads": 1, "kv": 1, "head_dim": 2}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("chunk_size", [6, 2**30])
def test_a_checkpoint_cut_at_every_byte(tmp_path, out, monkeypatch, plain, chunk_size):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", chunk_size)
    source = save(tmp_path / "model", random_params(**TINY), plain=plain)
    whole = source.read_bytes()
    count = len(checkpoint.read_catalog(MemoryFile(whole), BUDGET).arrays)
    between_records = []
    for length in range(len(whole)):
        catalog = checkpoint.read_catalog(MemoryFile(whole[:length]), BUDGET)
        if not catalog.is_cut_short:
            assert not catalog.damage
            between_records.append(length)
    assert len(between_records) == (0 if plain else count - 1)
    for length in (*range(0, len(whole), 199), *between_records):
        source.write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut short" if length else "empty"):
            streamconv.convert(source, out, settings={"head_dim": 2, **EPS_AND_THETA})
    assert not out.exists()


def mutate(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Favour the two ends, where a large file keeps its structure.
        near = rng.randrange(min(len(content), rng.choice([200, 8000, len(content)])))
        at = rng.choice([near, len(content) - 1 - near])
        new = rng.choice(
            [rng.randbytes(1), bytes([content[at] ^ 1 << rng.randrange(8)]), b"\xff" * 4, b"\0", b""]
        )
        content[at : at + rng.choice([len(new), len(new), 1])] = new
    return bytes(content)


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_files(parser):
    rng, originals, refused = random.Random(0), seeds(parser), 0
    rounds = {"sentencepiece": 100, "charsmap": 5}.get(parser, 400)
    for _ in range(rounds):
        refused += not PARSERS[parser](mutate(rng, rng.choice(originals)))
    assert all(map(PARSERS[parser], originals))
    assert 0 < refused < rounds


def array(shape, dtype="float32", data=b""):
    return msgpack.packb(msgpack.ExtType(1, msgpack.packb((shape, dtype, data))))


def chunked(count):
    return (
        b"\x83"
        + b"".join(map(msgpack.packb, ("__msgpack_chunked_array__", True, "chunks")))
        + b"\xde"
        + count
    )


PAST_LIMITS = {
    "records pass the limit": msgpack.packb([["opt_state"], b""]) * (checkpoint.MAX_RECORDS + 1),
    "limit of 512 bytes": record("k" * 513, 1),
    "limit of 2048 bytes": b"\x92\x91\xdb\xff\xff\xff\xf0" + b"k" * 100_000,
    "nests deeper": b"\x81\xa1k" * 100_000,
    "rank is over": msgpack.packb([["w"], array([1] * 9)]),
    "chunks pass the limit": b"\x81\xa1w" + chunked(b"\xff\xff"),
    "layers, over the limit": record("transformer/h/999999999/ffn_norm/kernel", np.ones(2)),
    "do not fit float32": msgpack.packb([["w"], array([2**60, 2**60])]),
    "cut short": b"\x92\x91\xa9opt_state\xc6\xff\xff\xff\xff" + bytes(1000),
    "stated length": b"\x92\x91\xa1w\xc6\xff\xff\xff\xff" + array([0]) + bytes(1000),
    "not the msgpack": b"\x92\xdd\xff\xff\xff\xff" + bytes(100_000),
}


def refusal_and_peak(action):
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as refusal:
            action()
        return str(refusal.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("message", PAST_LIMITS)
def test_limits_and_lying_lengths_take_little_memory(tmp_path, out, message):
    (tmp_path / "model").write_bytes(PAST_LIMITS[message])
    refusal, peak = refusal_and_peak(lambda: streamconv.convert(tmp_path / "model", out))
    assert message in refusal
    assert peak < 2**20


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"),
        b"\x80\x04Nr\xff\xff\xff\x7f0.",
        b"\x80\x04})" + b"\x85" * 300_000 + b"Ns.",
        pickle.dumps({"llama_config": {"hidden_size": 1 << 100_000}}),
        bytes(2**20 + 1),
    ],
    ids=["lying length", "huge memo index", "deep tuple", "huge number", "too large"],
)
def test_hostile_metadata_takes_little_memory(run_folder, out, content, monkeypatch):
    monkeypatch.setattr(pickle_data, "MAX_OPCODES", pickle_data.MAX_OPCODES // 8)  # Tracing is slow.
    (run_folder / "metadata.pkl").write_bytes(content)
    refusal, peak = refusal_and_peak(lambda: streamconv.convert(run_folder, out))
    assert "--no-metadata" in refusal
    assert peak < 2**25 // 8


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json"])
def test_an_oversized_tokenizer_is_not_read(tmp_path, out, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**30)
    refusal, peak = refusal_and_peak(lambda: streamconv.convert(DATA / "gqa", out, tokenizer=tmp_path / name))
    assert "over the limit" in refusal
    assert peak < 2**20
