"""Folders of PyTorch and safetensors files as people have them, read into named arrays."""

import json
import pickle
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from streamconv import InputError, SourceChangedError
from streamconv.arrays import allocate
from streamconv.dtypes import BY_LABEL
from streamconv.formats.hf_folder import file_names
from streamconv.formats.meta_folder import MetaFolder, is_meta_folder
from streamconv.storage import open_folder
from streamconv.views import View
from tests.support import contents, edit
from tests.support.faulty_server import faulty_server
from tests.support.meta import Strided, random_model, slices, torch_save, write_meta
from tests.support.parsers import BUDGET

MODEL, PARAMS = random_model()


def view_of(array):
    rows, columns = (1, *array.shape)[-2:][:: -1 if array.column_major else 1]
    return View(array.file, BY_LABEL[array.dtype], array.extents, rows, columns, columns)


def assert_holds(arrays, tensors):
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        bits = view_of(array).read()
        assert (array.shape, array.dtype) == (tensors[name].shape, tensors[name].dtype.name)
        assert (bits.T if array.column_major else bits).tobytes() == tensors[name].tobytes(), name


def refusal(reader, folder):
    with pytest.raises(InputError) as caught:
        reader(str(folder), BUDGET)
    return str(caught.value)


@pytest.fixture
def meta(tmp_path):
    return write_meta(tmp_path / "meta", MODEL, PARAMS, 4)


@pytest.mark.parametrize(("count", "embedding_axis", "kv"), [(1, 1, 4), (2, 1, 2), (4, 1, 4), (2, 0, 2)])
def test_metas_parts_are_joined(tmp_path, count, embedding_axis, kv):
    tensors, params = random_model(kv=kv)
    folder = MetaFolder(str(write_meta(tmp_path, tensors, params, count, embedding_axis)), BUDGET)
    assert is_meta_folder(folder.names)
    assert (folder.params, len(folder.files)) == (params, count)
    assert_holds(pickle.loads(pickle.dumps(folder.arrays)), tensors)


@pytest.mark.parametrize("numbers", [{0}, {1}, {0, 1}])
def test_parts_that_are_stored_by_columns(tmp_path, numbers):
    write_meta(tmp_path, MODEL, PARAMS, 2)
    for number in numbers:
        by_columns = [
            (name, Strided(array.T.reshape(-1), 0, array.shape, (1, len(array))[: array.ndim]))
            for name, array in slices(MODEL, number, 2)
        ]
        torch_save(tmp_path / f"consolidated.0{number}.pth", by_columns)
    assert_holds(MetaFolder(str(tmp_path), BUDGET).arrays, MODEL)


def test_any_range_of_a_joined_matrix_in_any_buffer(tmp_path):
    tensors, params = random_model(dim=256, layers=1, ffn=4400)
    arrays, rng = MetaFolder(str(write_meta(tmp_path, tensors, params, 4)), BUDGET).arrays, random.Random(0)
    for name in ("layers.0.feed_forward.w1.weight", "layers.0.feed_forward.w2.weight"):
        array, bits = arrays[name], tensors[name].view("<u2")
        for _ in range(10):
            start, end = sorted(rng.sample(range(array.size), 2))
            assert array.file.read(array.extents[0].offset + start, end - start) == bits.tobytes()[start:end]
            rows, columns = (range(*sorted(rng.sample(range(size), 2))) for size in bits.shape)
            part = view_of(array).part(rows, columns)
            out = np.empty((part.rows, part.columns), "<u2")
            part.read_into(out, allocate(part.least_buffer + rng.choice([0, 200_000, 2**20])))
            assert np.array_equal(out, bits[np.ix_(rows, columns)])


def test_mistrals_single_file(tmp_path):
    tensors, params = random_model(dtype=np.float16)
    save_file(tensors, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps(params | {"head_dim": 8}))
    assert_holds(MetaFolder(str(tmp_path), BUDGET).arrays, tensors)
    write_meta(tmp_path, tensors, params, 1)
    assert "consolidated.00.pth and consolidated.safetensors" in refusal(MetaFolder, tmp_path)


@pytest.mark.parametrize("numbers", [[0], [2], [3], [2, 3], [1, 2, 3]])
def test_a_missing_part_is_named(meta, numbers):
    names = [f"consolidated.0{number}.pth" for number in numbers]
    for name in names:
        (meta / name).unlink()
    assert f"is missing {', '.join(names)}. " in refusal(MetaFolder, meta)


LAST_NORM = "layers.1.ffn_norm.weight"
FOREIGN = {
    "of shape [48, 16]": random_model(dim=64)[0],
    "is float16": random_model(dtype=np.float16)[0],
    "layers.1.attention.wq.weight is absent": random_model(layers=1)[0],
    "other's is absent": random_model(layers=3)[0],
    f"{LAST_NORM} has other values": MODEL
    | {LAST_NORM: np.append(MODEL[LAST_NORM][:-1], -MODEL[LAST_NORM][-1:])},
}


@pytest.mark.parametrize("number", [0, 3])
@pytest.mark.parametrize("difference", FOREIGN)
def test_a_foreign_part_is_named(meta, number, difference):
    torch_save(meta / f"consolidated.0{number}.pth", slices(FOREIGN[difference], number, 4))
    message = refusal(MetaFolder, meta)
    assert f"consolidated.0{number}.pth does not belong" in message
    assert difference in message


def test_a_part_under_a_second_name(meta):
    shutil.copy(meta / "consolidated.01.pth", meta / "consolidated.04.pth")
    assert "holds consolidated.04.pth, for which" in refusal(MetaFolder, meta)
    (meta / "consolidated.04.pth").replace(meta / "consolidated.02.pth")
    assert "consolidated.01.pth and consolidated.02.pth hold the same slice" in refusal(MetaFolder, meta)


def test_params_of_another_model_or_none(meta):
    edit(meta / "params.json", dim=64)
    assert "params.json does not describe consolidated.00.pth" in refusal(MetaFolder, meta)
    edit(meta / "params.json", dim="32")
    assert "must give dim as a whole number" in refusal(MetaFolder, meta)
    (meta / "params.json").unlink()
    assert "no params.json" in refusal(MetaFolder, meta)


def test_a_part_that_changes_is_noticed(meta):
    whole = MetaFolder(str(meta), BUDGET).arrays["output.weight"].file
    assert whole.current_version() == whole.version
    (meta / "consolidated.03.pth").write_bytes(b"new")
    with pytest.raises(SourceChangedError, match=r"consolidated\.03\.pth"):
        whole.current_version()


def test_metas_layout_in_a_web_folder(tmp_path):
    tensors, params = random_model(layers=1)
    with faulty_server(contents(write_meta(tmp_path, tensors, params, 4))) as server:
        url = f"{server.url}/"
        assert is_meta_folder(file_names(open_folder(url)))
        assert_holds(MetaFolder(url, BUDGET).arrays, tensors)
        del server.files["consolidated.00.pth"], server.files["consolidated.03.pth"]
        assert is_meta_folder(file_names(open_folder(url)))
        assert "missing consolidated.00.pth, consolidated.03.pth" in refusal(MetaFolder, url)
