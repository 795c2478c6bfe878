"""The benchmarks' generator and checker, on which the full-size proof rests."""

import os
from dataclasses import replace

import numpy as np
import pytest

import streamconv
from benchmarks.full_size import check_shard
from benchmarks.synthetic import Checkpoint, write_in_metas_layout
from streamconv.families.rules import Sizes
from tests.support import checkpoints
from tests.support.checkpoints import EPS_AND_THETA, record

SIZES = Sizes(vocab=700, hidden=64, ffn=90, layers=2, query_width=64, kv_width=32)


def whole(values):
    return (
        values.source_rows(0, values.rows)
        .view({2: "bfloat16", 4: "f4"}[values.itemsize])
        .reshape(values.shape)
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"itemsize": 4}, {"stack_axis": 0}, {"stack_axis": 1}, {"optimizer_moments": 1}, {"row_step": 5}],
)
def test_it_is_what_the_serializer_would_write(tmp_path, monkeypatch, options):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 10_000)
    checkpoint = Checkpoint(SIZES, chunk_bytes=10_000, **options)
    path = checkpoint.write(tmp_path / "model")
    params = {name: whole(values) for name, values in checkpoint.arrays.items()}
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
        streamconv.convert(source, out, settings={"head_dim": 16, **EPS_AND_THETA}, overwrite=True, **options)
        return sum(
            check_shard(os.open(path, os.O_RDWR), checkpoint, 16) for path in out.glob("*.safetensors")
        )

    assert check() == 21
    with pytest.raises(SystemExit, match="q_proj"):
        check(rope_layout="half")


def test_metas_layout_holds_the_same_model(tmp_path, out):
    sizes = replace(SIZES, ffn=88)
    folder = write_in_metas_layout(tmp_path / "meta", sizes, 2, head_dim=16)
    streamconv.to_easylm(folder, out, settings={"max_position_embeddings": 2048})
    source = Checkpoint(sizes).write(tmp_path / "model")
    streamconv.to_easylm(source, tmp_path / "again", settings={"head_dim": 16, **EPS_AND_THETA})
    assert out.read_bytes() == (tmp_path / "again").read_bytes()
