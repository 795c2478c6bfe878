"""The headers of checkpoints, safetensors files and PyTorch files, at the edges of what is read."""

import json
import zipfile
import zlib
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest

from streamconv import InputError
from streamconv.basics.dtypes import DType
from streamconv.basics.memory import BudgetError
from streamconv.formats.checkpoint import first_name, read_catalog, read_step, starts_like_a_checkpoint
from streamconv.formats.checkpoint_layout import MAX_RECORD_BYTES, streaming_records
from streamconv.formats.crc import CheckedFile
from streamconv.formats.cursor import Cursor, Malformed
from streamconv.formats.layout import Entry
from streamconv.formats.pickle_data import Call, Name
from streamconv.formats.safetensors_file import read_header
from streamconv.formats.tensor_file import as_in_pytorch
from streamconv.formats.torch_file import _tensor, read_torch_file
from streamconv.formats.views import StoredArray
from tests.support.checkpoints import record
from tests.support.meta import Strided, torch_save
from tests.support.parsers import BUDGET, MemoryFile

ONE = np.ones(1, "f4")
FIRST = record("first", ONE)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 8, 16, 256, 65_536])
def test_every_width_of_a_msgpack_length(length):
    body = bytes(length)
    assert Cursor(MemoryFile(msgpack.packb(body))).bin_header() == length
    assert Cursor(MemoryFile(msgpack.packb(msgpack.ExtType(3, body)))).ext_header() == (3, length)


def test_a_header_of_another_type():
    for read in (Cursor.bin_header, Cursor.ext_header):
        with pytest.raises(Malformed, match="was expected"):
            read(Cursor(MemoryFile(b"\x01\x01")))


def array(*fields, kind=1):
    return msgpack.ExtType(kind, msgpack.packb(fields))


def chunked(shape, **chunks):
    chunks = {name.removeprefix("_"): chunk for name, chunk in chunks.items()}
    return {"__msgpack_chunked_array__": True, "shape": shape, "chunks": chunks}


def catalog(content):
    return read_catalog(MemoryFile(content), BUDGET)


DAMAGE = [
    (FIRST, "the weight first is repeated"),
    (msgpack.packb([["a"], b"", 1]), "not a pair"),
    (msgpack.packb([[], b""]), "not made of strings"),
    (msgpack.packb([[1], b""]), "not made of strings"),
    (msgpack.packb(["a", b""]), "not made of strings"),
    (msgpack.packb([["a"], b"\x01\x01"]), "does not fit its contents"),
    (record("a" + "/a" * 32, ONE), "deeper than the limit of 32"),
    (record("a" * 256 + "/" + "a" * 256, ONE), "over the limit of 512 bytes"),
    (record("a" * 3000, ONE), "over the limit of 2048 bytes"),
    (record("a", np.ones((1,) * 9)), "rank is over the limit of 8"),
    (record("a", array([1], "float32", bytes(4), kind=2)), "not a flax array"),
    (record("a", array([1], "float32")), "not a flax array"),
    (record("a", array([1], 7, bytes(4))), "not a name"),
    (record("a", array([-1], "int8", b"")), "not a list of sizes"),
    (record("a", array([1.0], "int8", b"")), "not a list of sizes"),
    (record("a", array(1, "int8", b"")), "not a list of sizes"),
    (record("a", array([2], "float32", bytes(4))), "4 bytes do not fit float32 of shape [2]"),
    (record("a", chunked({"0": 1})), "lacks its shape or a chunk"),
    (record("a", chunked(1, _0=ONE)), "lacks its shape or a chunk"),
    (record("a", chunked({"0": 1}, _1=ONE)), "lacks its shape or a chunk"),
    (record("a", chunked({"0": 2}, _0=ONE)), "do not add up"),
    (record("a", chunked({"0": 2}, _0=ONE, _1=ONE.astype("f2"))), "do not add up"),
]


@pytest.mark.parametrize(("content", "message"), DAMAGE, ids=range(len(DAMAGE)))
def test_a_record_that_flax_did_not_write(content, message):
    found = catalog(FIRST + content)
    assert message in found.damage
    assert not found.is_cut_short


def test_records_at_the_limits():
    arrays = {"a" + "/a" * 31: ONE, "b" * 512: ONE, "c": np.ones((1,) * 8), "d": np.ones((0, 2))}
    found = catalog(b"".join(record(name, value) for name, value in arrays.items()))
    assert (found.damage, found.layout, list(found.arrays)) == (None, "streaming", list(arrays))


def test_a_checkpoint_that_ends_early_or_late():
    for content in (b"", FIRST[:2], FIRST[:3], FIRST[:-1]):
        assert (catalog(content).is_cut_short, catalog(content).layout) == (True, "streaming")
    assert "does not fit its contents" in catalog(msgpack.packb({"a": 1}) + b"\x01").damage
    for content in (b"text", b"\x92\xdc\x01"):
        with pytest.raises(InputError, match="not an EasyLM checkpoint"):
            catalog(content)


def test_the_step_and_the_optimizers_state():
    for step in (300, np.int32(300), np.int64(300)):
        assert read_step(MemoryFile(record("step", step) + FIRST), BUDGET) == 300
    for other in (np.float32(300), np.ones(1, "i4"), "300"):
        assert read_step(MemoryFile(record("step", other) + FIRST), BUDGET) is None
    assert catalog(record("opt_state/a", "abc") + record("opt_state/b", "abc")).optimizer_bytes == 8
    plain = catalog(msgpack.packb({"opt_state": {"a": "abc"}, "params": {"params": {"b": 1, "c": None}}}))
    assert (plain.layout, plain.optimizer_bytes, list(plain.arrays)) == ("flax", 4, ["b"])


def test_how_a_checkpoint_starts():
    heads = [FIRST[:3], b"\x81\xa1a", b"\x8f\xa1a", FIRST[:2], b"\x92\x91\x01", b"\x92\xa1\xa1", b"\x90\xa1a"]
    assert list(map(starts_like_a_checkpoint, heads)) == [True] * 3 + [False] * 4
    assert [first_name(MemoryFile(content)) for content in (record("a/b", ONE), b"text")] == ["a/b", ""]


def safetensors(size, **tensors):
    keys = ("dtype", "shape", "data_offsets")
    text = json.dumps({name: dict(zip(keys, each, strict=False)) for name, each in tensors.items()}).encode()
    return read_header(MemoryFile(len(text).to_bytes(8, "little") + text + bytes(size)), BUDGET).arrays


def test_the_tensors_of_a_safetensors_file():
    found = safetensors(5, b=("I8", [1] * 8, [4, 5]), a=("F16", [2], [0, 4]), c=("F32", [0], [5, 5]))
    assert [(each.dtype, each.size) for each in found.values()] == [("I8", 1), ("float16", 4), ("float32", 0)]
    assert safetensors(0) == {}


@pytest.mark.parametrize(
    ("size", "fields", "message"),
    [
        (3, ("F32", [1], [0, 4]), "cut short"),
        (5, ("F32", [1], [0, 4]), "do not fill it exactly"),
        (5, ("F32", [1], [1, 5]), "do not fill it exactly"),
        (4, ("F32", [2], [0, 4]), "fit together"),
        (4, ("F32", [1] * 9, [0, 4]), "fit together"),
        (4, ("F32", [1.0], [0, 4]), "fit together"),
        (4, ("I8", [4], [4, 0]), "fit together"),
        (4, (7, [1], [0, 4]), "fit together"),
        (4, ("F32", [1]), "fit together"),
    ],
)
def test_a_safetensors_header_that_does_not_fit(size, fields, message):
    with pytest.raises(InputError, match=message):
        safetensors(size, a=fields)


def test_flaxs_names_as_pytorch_has_them():
    stored = StoredArray(None, (2, 3), "float32", ())
    found = as_in_pytorch(dict.fromkeys(["a/b/kernel", "c/embedding", "d/scale", "d/bias"], stored))
    assert {name: each.shape for name, each in found.items()} == {
        "a.b.weight": (3, 2),
        "c.weight": (2, 3),
        "d.weight": (2, 3),
        "d.bias": (2, 3),
    }


def test_a_checksum_over_reads_in_any_order():
    content = b"0123456789"
    for reads in ([], [(0, 10)], [(6, 2), (2, 3), (3, 4)]):
        file = CheckedFile(MemoryFile(content), 2, 8, zlib.crc32(b"234567"))
        assert [file.read(*span) for span in reads] == [content[at : at + length] for at, length in reads]
        file.check_rest()
    with pytest.raises(InputError, match="bytes 2 to 7 do not match"):
        CheckedFile(MemoryFile(content), 2, 8, 1).check_rest()


def test_strided_tensors_of_pytorch(tmp_path):
    values = np.arange(12, dtype="f4")
    views = {"rows": (6, (2, 3), (3, 1)), "columns": (0, (2, 3), (1, 2)), "gaps": (1, (3,), (4,))}
    views |= {"cube": (0, (1, 1, 1), (1, 1, 1)), "empty": (0, (0,), (1,))}
    path = torch_save(tmp_path / "file", [(name, Strided(values, *view)) for name, view in views.items()])
    arrays = read_torch_file(MemoryFile(path.read_bytes()), BUDGET)
    assert {
        name: each.read_rows(range((1, *each.shape)[-2])).view("f4").tolist()
        for name, each in arrays.items()
        if each.extents
    } == {"rows": [[6, 7, 8], [9, 10, 11]], "columns": [[0, 2, 4], [1, 3, 5]], "gaps": [[1, 5, 9]]}


@pytest.mark.parametrize(
    ("view", "members", "message"),
    [
        ((1, (2,), (1,)), {}, "too few values"),
        ((-1, (2,), (1,)), {}, "not a plain tensor"),
        ((0, (2,), (1, 1)), {}, "not a plain tensor"),
        ((0, (1,) * 9, (1,) * 9), {}, "not a plain tensor"),
        ((0, (2,), (1,)), {"archive/byteorder": b"big"}, "little-endian"),
        ((0, (2,), (1,)), {"other/data.pkl": b"]."}, "no dict of tensors"),
        ((0, (2,), (1,)), {"other/data.pkl": b"]"}, "cannot be read"),
    ],
)
def test_a_pytorch_file_that_is_refused(tmp_path, view, members, message):
    path = torch_save(tmp_path / "file", [("a", Strided(np.ones(2, "f4"), *view))])
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(InputError, match=message):
        read_torch_file(MemoryFile(path.read_bytes()), BUDGET)


def test_a_member_that_is_not_where_the_directory_says(tmp_path):
    content = torch_save(tmp_path / "file", [("a", ONE)]).read_bytes()
    moved = b"PK\x03\x04" + content[4:].replace(b"PK\x03\x04", b"PK\x03\x05")
    with pytest.raises(InputError, match=r"data\.pkl is not where its zip directory says"):
        read_torch_file(MemoryFile(moved), BUDGET)


def test_the_bytes_around_an_array_are_those_that_msgpack_writes():
    for count in (1, 2, 3, 60, 61, 63, 64, 16_384):
        ((key, header, _),) = streaming_records([Entry("a/b", DType.F32, (count,))])
        assert key + header + bytes(4 * count) == record("a/b", np.zeros(count, "f4"))


def test_no_record_is_larger_than_a_trainer_can_load():
    (segments,) = streaming_records([Entry("a", DType.F32, (2**29 - 64,))])
    assert [len(each) for each in segments if not isinstance(each, bytes)] == [2**30, 2**30 - 256]
    for dtype, count, ending in [(DType.F32, 2**29, "pass --dtype bf16$"), (DType.BF16, 2**30, "2 GiB$")]:
        with pytest.raises(InputError, match=ending):
            list(streaming_records([Entry("a", dtype, (count,))]))


def test_a_large_array_is_cut_into_chunks_as_flax_does(monkeypatch):
    monkeypatch.setattr("streamconv.formats.checkpoint_layout.CHUNK_BYTES", 16)
    monkeypatch.setattr("tests.support.checkpoints.CHUNK_BYTES", 16)
    for shape in ((2, 2), (2, 5)):
        (segments,) = streaming_records([Entry("a", DType.F32, shape)])
        written = b"".join(each if isinstance(each, bytes) else bytes(len(each)) for each in segments)
        assert written == record("a", np.zeros(shape, "f4"))


def test_a_pytorch_file_from_before_the_zip_format():
    with pytest.raises(InputError, match="which streamconv does not read"):
        read_torch_file(MemoryFile(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"), BUDGET)


def test_the_ways_in_which_pytorch_wraps_a_tensor():
    def rebuilt(version, *more):
        storage = ["storage", Name("torch.FloatStorage"), "7", "cpu", 2]
        return Call(f"torch._utils._rebuild_tensor_{version}", [storage, 0, [2], [1], False, {}, *more])

    plain, wanted = rebuilt("v2"), ("torch.FloatStorage", "data/7", 0, (2,), (1,))
    for ending in ("parameter", "parameter_with_state"):
        assert _tensor(Call(f"torch._utils._rebuild_{ending}", [plain])) == wanted
    for kind in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        arguments = [Name(plain.function), Name(kind), plain.arguments]
        assert _tensor(Call("torch._tensor._rebuild_from_type_v2", arguments)) == wanted
    assert _tensor(rebuilt("v3", Name("torch.float8_e5m2"))).kind == "torch.float8_e5m2"
    for other in (rebuilt("v4"), rebuilt("v2", {"neg": True})):
        with pytest.raises(TypeError):
            _tensor(other)


def test_the_largest_record_is_one_byte_short_of_2_gib():
    assert MAX_RECORD_BYTES == 2_147_483_647


def test_the_largest_headers_that_are_read(tmp_path):
    for length, message in {2**22: "not valid JSON", 2**22 + 1: "over the limit"}.items():
        with pytest.raises(InputError, match=message):
            read_header(MemoryFile(length.to_bytes(8, "little") + b"{".ljust(length, b"x")), BUDGET)
    for length, message in {2**20: "cannot be read", 2**20 + 1: "over the limit of 1 MiB"}.items():
        with zipfile.ZipFile(tmp_path / "file", "w") as archive:
            archive.writestr("archive/data.pkl", bytes(length))
        with pytest.raises(InputError, match=message):
            read_torch_file(MemoryFile((tmp_path / "file").read_bytes()), BUDGET)


def test_many_arrays_are_counted_if_the_most_that_we_allow_would_not_fit(monkeypatch):
    monkeypatch.setattr("streamconv.formats.checkpoint.MANY_TENSORS", 2)
    asked = []

    def require_for_tensors(count):
        asked.append(count)
        if count > 3:
            raise BudgetError("too many")

    content = msgpack.packb({"a": 1, "b": 1, "c": 1, "d": None, "opt_state": {"a": 1}})
    read_catalog(MemoryFile(content), SimpleNamespace(require_for_tensors=require_for_tensors))
    assert asked == [20_000, 3]
