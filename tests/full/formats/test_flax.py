"""Our reader, our writer and the tests' own serializer, against flax's."""

import pickle

import msgpack
import numpy as np
import pytest
from flax import serialization, traverse_util
from ml_collections import ConfigDict

import streamconv
from streamconv.formats import checkpoint_layout
from streamconv.formats.pickle_data import read_pickle
from tests.support import checkpoints
from tests.support.checkpoints import (
    assert_same_tensors,
    naive_conversion,
    random_params,
    record,
    save,
    save_folder,
)


def read_with_flax(path):
    with path.open("rb") as file:
        records = msgpack.Unpacker(file, read_size=2**26, max_buffer_size=0)
        return {"/".join(key): serialization.from_bytes(None, value) for key, value in records}


@pytest.mark.parametrize("chunk_bytes", [2**30, 100, 6])
def test_the_tests_write_checkpoints_as_flax_does(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", chunk_bytes)
    params = random_params() | {"step": np.int32(3), "count": 4, "opt_state/0": {}}
    for name, value in params.items():
        assert record(name, value) == msgpack.packb((name.split("/"), serialization.to_bytes(value)))
    whole = serialization.to_bytes(traverse_util.unflatten_dict(params, sep="/"))
    assert save(tmp_path / "plain", params, plain=True).read_bytes() == whole


@pytest.mark.parametrize("streaming", [True, False])
def test_flax_reads_what_we_write(tmp_path, out, monkeypatch, streaming):
    monkeypatch.setattr(checkpoint_layout, "CHUNK_BYTES", 300)
    params = random_params()
    streamconv.to_easylm(save_folder(tmp_path / "hf", naive_conversion(params, 4)), out, streaming=streaming)
    plain = streaming or traverse_util.flatten_dict(serialization.msgpack_restore(out.read_bytes()), sep="/")
    assert_same_tensors(read_with_flax(out) if streaming else plain, params)


def test_flax_reads_an_array_over_2_to_the_30_bytes_and_would_write_the_same(tmp_path, out):
    params = random_params(vocab=2, hidden=516, ffn=2, layers=1, heads=2, kv=2, head_dim=258, dtype="f4")
    tensors = naive_conversion(params, 258)
    del tensors["lm_head.weight"]
    embedding = tensors["model.embed_tokens.weight"] = (
        np.arange(521_000 * 516, dtype="u4").view("f4").reshape(-1, 516)
    )
    folder = save_folder(tmp_path / "hf", tensors, num_attention_heads=2, tie_word_embeddings=True)
    streamconv.to_easylm(folder, out, settings={"tie_word_embeddings": True})
    assert embedding.nbytes > 2**30
    assert np.array_equal(read_with_flax(out)["transformer/wte/embedding"].view("u4"), embedding.view("u4"))
    first = msgpack.packb((["transformer", "wte", "embedding"], serialization.to_bytes(embedding)))
    with out.open("rb") as file:
        assert file.read(len(first)) == first
    streamconv.verify(out, folder)
    out.unlink()
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_reads_as_pickle_reads_it(protocol):
    shared = {"n": [1, -70000, 2**40, 1e-6, None, True, False, "ä"]}
    document = {"a": shared, "b": shared, "c": {}, "config": ConfigDict({"x": 3})}
    assert read_pickle(pickle.dumps(document, protocol)) == document | {"config": {"x": 3}}
