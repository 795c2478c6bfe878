"""The benchmarks' generator and checker, on which the full-size proof rests."""

import os

import msgpack
import numpy as np
import pytest
from flax import serialization

import streamconv
from benchmarks.full_size import check_shard
from benchmarks.synthetic import Checkpoint
from streamconv.llama.tensors import Sizes
from tests.support.checkpoints import record

SIZES = Sizes(vocab=700, hidden=64, ffn=90, layers=2, query=64, key=32)


@pytest.mark.parametrize(
    "options",
    [{}, {"itemsize": 4}, {"stack_axis": 0}, {"stack_axis": 1}, {"optimizer_moments": 1}, {"row_step": 5}],
)
def test_flax_reads_it_and_would_write_the_same_bytes(tmp_path, monkeypatch, options):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 10_000)
    checkpoint = Checkpoint(SIZES, chunk_bytes=10_000, **options)
    path = checkpoint.write(tmp_path / "model")
    with path.open("rb") as file:
        params = {
            "/".join(key): serialization.from_bytes(None, value) for key, value in msgpack.Unpacker(file)
        }
    assert path.read_bytes() == b"".join(map(record, params, params.values()))
    assert path.read_bytes()[77:50_001] == b"".join(checkpoint.pieces(77, 50_001))
    head = next(value for name, value in params.items() if "lm_head" in name).astype(np.float32)
    assert 0.015 < head[head != 0].std() < 0.03


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="the benchmarks run on Linux")
@pytest.mark.parametrize("row_step", [1, 5])
def test_the_checker_accepts_only_a_right_conversion(tmp_path, out, row_step):
    checkpoint = Checkpoint(SIZES, row_step=row_step)
    source = checkpoint.write(tmp_path / "model")

    def check(**options):
        streamconv.convert(source, out, settings={"head_dim": 16}, overwrite=True, **options)
        return sum(
            check_shard(os.open(path, os.O_RDWR), checkpoint, 16) for path in out.glob("*.safetensors")
        )

    assert check() == 21
    with pytest.raises(SystemExit, match="q_proj"):
        check(rope_layout="half")
