"""First bytes, pickles, protobuf, JSON and the names in a folder, against the standard library's writers."""

import bz2
import collections
import gzip
import io
import lzma
import pickle
import tarfile

import pytest

from streamconv import InputError
from streamconv.formats import hf_folder, json_file, protobuf
from streamconv.formats.pickle_data import OPAQUE, Name, read_pickle
from streamconv.formats.signatures import bad_download, foreign_kind, not_as_named, other_format
from tests.support.parsers import BUDGET


def tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return content.getvalue()


BAD_DOWNLOADS = {
    "empty": b"",
    "filled with zeros": bytes(512),
    "a Git LFS pointer": b"version https://git-lfs",
    "an HTML or XML page": b"\n<!DOCTYPE html>",
    "gzip": gzip.compress(b"a"),
    "xz": lzma.compress(b"a", preset=0),
    "bzip2": bz2.compress(b"a", 1),
    "zstd": bytes.fromhex("28b52ffd"),
    "lz4": bytes.fromhex("04224d18"),
    "a compressed 7z": bytes.fromhex("377abcaf271c"),
    "a tar archive": tar(),
}
OTHER_FORMATS = {
    "a PyTorch file": b"PK\x03\x04\nmodel/data.pkl",
    "a PyTorch file in the format from before version 1.6": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "a zip archive": b"PK\x03\x04",
    "a GGUF file": b"GGUF",
    "a safetensors file": (2).to_bytes(8, "little") + b"{}",
    "a Python pickle": pickle.dumps({}),
}


def test_a_file_is_known_by_its_first_bytes():
    for kind, head in BAD_DOWNLOADS.items():
        assert bad_download(head).startswith(kind)
        assert foreign_kind(head) == not_as_named(head, "a model") == bad_download(head)
    for kind, head in OTHER_FORMATS.items():
        assert (bad_download(head), other_format(head)) == (None, kind)
        assert foreign_kind(head).startswith(f"{kind}. ")
        assert not_as_named(head, "a model").startswith(f"{kind}, although")
    assert foreign_kind(bytes(511) + b"a") is None
    assert not_as_named(b"text", "a model").startswith("not a model")


@pytest.mark.parametrize("protocol", range(6))
def test_the_plain_data_of_a_pickle(protocol):
    shared = [1.5, "é"]
    data = {"flags": [None, True, False], "a": shared, "b": shared, "one": [{"key": 2**64 - 1}], 7: "lost"}
    data |= {"tuples": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)], "huge": 2**64}
    data |= {"ordered": collections.OrderedDict(a=1, b=2), "class": collections.Counter}
    found = read_pickle(pickle.dumps(data, protocol))
    assert found == {
        "flags": [None, True, False],
        "a": [1.5, "é"],
        "b": [1.5, "é"],
        "one": [{"key": 2**64 - 1}],
        "tuples": [[], [1], [1, 2], [1, 2, 3], [1, 2, 3, 4]],
        "huge": OPAQUE,
        "ordered": {"a": 1, "b": 2},
        "class": Name("collections.Counter"),
    }


def test_the_objects_of_a_pickle():
    for content in (b"(imodule\nname\n.", b"Pname\n.", b"\x82\x01.", b"\x83\x01\0.", b"\x84\x01\0\0\0."):
        assert read_pickle(content) is OPAQUE
    assert read_pickle(b"K\x052\x86.") == [5, 5]
    config_dict = b"cmodule\nConfigDict\n)\x81}V_fields\n}Va\nK\x01ssb."
    assert read_pickle(config_dict) == {"a": 1}
    for content in (b".", b"K\x01\x86.", b"h\x01."):
        with pytest.raises(ValueError, match="do not fit together"):
            read_pickle(content)


def test_the_fields_of_a_protobuf_message():
    message = bytes.fromhex("089601 12026869 190102030405060708 2501020304 288001 30" + "ff" * 9 + "01")
    assert list(protobuf.fields(message)) == [
        (1, 150),
        (2, b"hi"),
        (3, bytes(range(1, 9))),
        (4, bytes(range(1, 5))),
        (5, 128),
        (6, 2**64 - 1),
    ]
    for broken, reason in {"0896": "number is cut", "120268": "field is cut", "0b": "unknown type"}.items():
        with pytest.raises(ValueError, match=reason):
            list(protobuf.fields(bytes.fromhex(broken)))


def test_json_as_it_is_read_and_written():
    assert json_file.serialize({"a": [1]}) == b'{\n  "a": [\n    1\n  ]\n}\n'
    assert json_file.parse_object(b'{"a": 1, "a": 1}', "file", BUDGET) == {"a": 1}
    assert json_file.parse_object(b'{"loss": NaN, "a": 1, "a": 1}', "file", BUDGET)["a"] == 1
    for content, message in {
        b'{"a": 1, "a": 2}': "given twice",
        b"[]": "a JSON object",
        b"": "empty",
    }.items():
        with pytest.raises(InputError, match=message):
            json_file.parse_object(content, "file", BUDGET)


def test_the_files_of_a_model():
    weights = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    weights += ["pytorch_model.bin.index.json", "model-1-of-2.safetensors", "pytorch_model-1-of-2.bin"]
    small = ["config.json", "generation_config.json", "tokenizer.model", "vocab.json"]
    names = [*weights, *small, "flax_model.msgpack", "README.md"]
    assert list(filter(hf_folder.is_weight_file, names)) == weights
    assert list(filter(hf_folder.is_model_file, names)) == weights + small
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        assert hf_folder.is_adapter_folder(["adapter_config.json", name])
        assert not hf_folder.is_adapter_folder([name])
