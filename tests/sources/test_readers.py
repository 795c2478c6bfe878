"""Folders of PyTorch and safetensors files as people have them, read into named arrays."""

import json
import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

import streamconv
from streamconv import InputError, SourceChangedError
from streamconv.basics.arrays import allocate
from streamconv.formats.checkpoint import read_catalog, read_step
from streamconv.formats.hf_folder import INDEX, file_names
from streamconv.sources.meta_folder import holds_meta_model
from streamconv.storage import open_file, open_folder
from tests.support import CASES, contents, edit, fill
from tests.support.checkpoints import record
from tests.support.faulty_server import faulty_server
from tests.support.folders import assert_holds, meta_folder, model_folder, refusal, view_of
from tests.support.meta import Strided, random_model, slices, torch_save, write_meta
from tests.support.parsers import BUDGET, MemoryFile

MODEL, PARAMS = random_model()


@pytest.fixture
def meta(tmp_path):
    return write_meta(tmp_path / "meta", MODEL, PARAMS, 4)


@pytest.mark.parametrize(("count", "embedding_axis", "kv"), [(1, 1, 4), (2, 1, 2), (4, 1, 4), (2, 0, 2)])
def test_metas_parts_are_joined(tmp_path, count, embedding_axis, kv):
    tensors, params = random_model(kv=kv)
    folder = meta_folder(str(write_meta(tmp_path, tensors, params, count, embedding_axis)), BUDGET)
    assert holds_meta_model(folder.names)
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
    assert_holds(meta_folder(str(tmp_path), BUDGET).arrays, MODEL)


def test_any_range_of_a_joined_matrix_in_any_buffer(tmp_path):
    tensors, params = random_model(dim=256, layers=1, ffn=4400)
    arrays, rng = meta_folder(str(write_meta(tmp_path, tensors, params, 4)), BUDGET).arrays, random.Random(0)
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
    assert_holds(meta_folder(str(tmp_path), BUDGET).arrays, tensors)
    write_meta(tmp_path, tensors, params, 1)
    assert "consolidated.00.pth and consolidated.safetensors" in refusal(meta_folder, tmp_path)


@pytest.mark.parametrize("numbers", [[0], [2], [3], [2, 3], [1, 2, 3]])
def test_a_missing_part_is_named(meta, numbers):
    names = [f"consolidated.0{number}.pth" for number in numbers]
    for name in names:
        (meta / name).unlink()
    assert f"is missing {', '.join(names)}. " in refusal(meta_folder, meta)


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
    message = refusal(meta_folder, meta)
    assert f"consolidated.0{number}.pth does not belong" in message
    assert difference in message


def test_a_part_under_a_second_name(meta):
    shutil.copy(meta / "consolidated.01.pth", meta / "consolidated.04.pth")
    assert "holds consolidated.04.pth, for which" in refusal(meta_folder, meta)
    (meta / "consolidated.04.pth").replace(meta / "consolidated.02.pth")
    assert "consolidated.01.pth and consolidated.02.pth hold the same slice" in refusal(meta_folder, meta)


def test_params_of_another_model_or_none(meta):
    edit(meta / "params.json", dim=64)
    assert "params.json does not describe consolidated.00.pth" in refusal(meta_folder, meta)
    edit(meta / "params.json", dim="32")
    assert "must give dim as a whole number" in refusal(meta_folder, meta)
    (meta / "params.json").unlink()
    assert "no params.json" in refusal(meta_folder, meta)


def test_a_part_that_changes_is_noticed(meta):
    whole = meta_folder(str(meta), BUDGET).arrays["output.weight"].file
    assert whole.current_version() == whole.version
    (meta / "consolidated.03.pth").write_bytes(b"new")
    with pytest.raises(SourceChangedError, match=r"consolidated\.03\.pth"):
        whole.current_version()


def test_metas_layout_in_a_web_folder(tmp_path):
    tensors, params = random_model(layers=1)
    with faulty_server(contents(write_meta(tmp_path, tensors, params, 4))) as server:
        url = f"{server.url}/"
        assert holds_meta_model(file_names(open_folder(url)))
        assert_holds(meta_folder(url, BUDGET).arrays, tensors)
        del server.files["consolidated.00.pth"], server.files["consolidated.03.pth"]
        assert holds_meta_model(file_names(open_folder(url)))
        assert "missing consolidated.00.pth, consolidated.03.pth" in refusal(meta_folder, url)


def test_strided_views_of_a_fused_matrix():
    arrays = model_folder(str(CASES / "fused_split/hf"), BUDGET).arrays
    assert_holds(arrays, load_file(CASES / "fused_split/clean/model.safetensors"))


def test_any_strides(tmp_path):
    """Gaps, overlaps and repeats, some of them in a view that spans more than one read."""
    rng, storage = random.Random(0), np.arange(600_000, dtype=np.float32)
    views = {}
    for number in range(150):
        shape = tuple(rng.choice([1, 2, 7, 40]) for _ in range(rng.choice([1, 2, 2])))
        strides = tuple(rng.choice([0, 1, 2, 7, 40, 7001]) for _ in shape)
        views[f"w{number}"] = Strided(storage, rng.randrange(9), shape, strides)
    torch_save(tmp_path / "pytorch_model.bin", views.items())
    tensors = {
        name: np.lib.stride_tricks.as_strided(storage[first:], shape, [4 * stride for stride in strides])
        for name, (_, first, shape, strides) in views.items()
    }
    assert_holds(model_folder(str(tmp_path), BUDGET).arrays, tensors)


RNG = np.random.default_rng(0)
NEW = {f"model.{name}.weight": RNG.normal(0, 0.02, (600, 512)).astype("f4") for name in "ab"}
A, B = NEW


def changed_at(row):
    tensors = NEW | {B: NEW[B].copy()}
    tensors[B][row, 7] += 0.01
    return tensors


def save_as(folder, entry, tensors, index_too=True):
    """Whole or in shards, and in either format, as the entry's name says."""
    whole = entry.removesuffix(".index.json")
    stem, suffix = whole.split(".")
    places = {
        name: whole if whole == entry else f"{stem}-0000{number}-of-00002.{suffix}"
        for number, name in enumerate(tensors, 1)
    }
    for file in set(places.values()):
        held = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        if suffix == "bin":
            torch_save(folder / file, held.items())
        else:
            save_file(held, folder / file)
    if whole != entry and index_too:
        fill(folder, {entry: {"weight_map": places}})


PAIRS = [
    ("model.safetensors", INDEX),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ("model.safetensors", "pytorch_model.bin"),
    (INDEX, "pytorch_model.bin"),
    (INDEX, "pytorch_model.bin.index.json"),
]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_two_sets_of_weights_are_refused_only_if_they_differ(tmp_path, first, second):
    save_as(tmp_path, first, NEW)
    save_as(tmp_path, second, NEW)
    assert_holds(model_folder(str(tmp_path), BUDGET).arrays, NEW)
    save_as(tmp_path, second, changed_at(300 if first[0] == second[0] else -1))
    message = refusal(model_folder, tmp_path)
    assert f"two different sets of weights, {first} and {second}" in message
    assert B in message


def test_a_stale_single_file_on_a_disk_and_on_the_web():
    both = f"model.safetensors and {INDEX}"
    assert both in refusal(model_folder, CASES / "stale_single/hf")
    with faulty_server(contents(CASES / "stale_single/hf")) as server:
        assert both in refusal(model_folder, f"{server.url}/")


def test_shards_of_a_save_that_never_wrote_its_index(tmp_path):
    save_as(tmp_path, "model.safetensors", NEW)
    save_as(tmp_path, INDEX, changed_at(300), index_too=False)
    assert "model.safetensors and model-00002-of-00002.safetensors" in refusal(model_folder, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_same_model_in_another_format_and_dtype(tmp_path, dtype):
    save_as(tmp_path, "model.safetensors", NEW)
    for tensors, is_same in ((NEW, True), (changed_at(0), False)):
        rounded = {name.removeprefix("model."): tensor.astype(dtype) for name, tensor in tensors.items()}
        save_as(tmp_path, "pytorch_model.bin", rounded)
        if is_same:
            assert_holds(model_folder(str(tmp_path), BUDGET).arrays, NEW)
        else:
            assert "two different sets" in refusal(model_folder, tmp_path)


@pytest.mark.parametrize(
    "others",
    [
        {INDEX: {"weight_map": dict.fromkeys(NEW, "model.safetensors")}},
        {INDEX: {"weight_map": dict.fromkeys(NEW, "model-00001-of-00001.safetensors")}},
        {"pytorch_model.bin": "version https://git-lfs.github.com/spec/v1\n"},
        {"consolidated.safetensors": save({"norm.weight": np.ones(2)}), "params.json": PARAMS},
    ],
    ids=["an index of the one file", "an index whose shards are gone", "a pointer", "Mistral's own file"],
)
def test_files_that_are_no_second_model(tmp_path, others):
    save_as(fill(tmp_path, others), "model.safetensors", NEW)
    folder = model_folder(str(tmp_path), BUDGET)
    assert_holds(folder.arrays, NEW)


def test_an_index_gives_only_the_names_of_files(tmp_path):
    save_as(tmp_path, INDEX, NEW)
    first, second = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    edit(tmp_path / INDEX, weight_map={A: second, B: first, "lm_head.weight": first})
    save_file(NEW, tmp_path / first)
    assert_holds(model_folder(str(tmp_path), BUDGET).arrays, NEW)
    save_file(changed_at(300), tmp_path / first)
    assert f"{first} and {second} hold different tensors under the name {B}" in refusal(
        model_folder, tmp_path
    )


def assert_blames_no_sound_file(message):
    assert not any(word in message.lower() for word in ("cut short", "damaged", "malformed", "fetch it"))


@pytest.mark.parametrize(
    ("files", "told"),
    [
        (["model.fp16.safetensors", "config.json"], "has model.fp16.safetensors, config.json"),
        (["model-00001-of-00002.safetensors"], "lack their index"),
        (["pytorch_model-00001-of-00002.bin"], "lack their index"),
        (["snapshots/0123abc/config.json"], "has snapshots/"),
        (["global_step9/zero_pp_rank_0_mp_rank_00_model_states.pt"], "zero_to_fp32.py"),
        (["pytorch_model_fsdp_0/__0_0.distcp"], "FSDP save that was not gathered"),
        (["adapter_config.json", "adapters.safetensors"], "has adapters.safetensors, adapter_config.json"),
        (["consolidated.pth", "params.json"], "has consolidated.pth, params.json"),
        (["llama.Q4.gguf"], "llama.cpp"),
    ],
)
def test_a_folder_that_cannot_be_read_is_described(cli, tmp_path, out, files, told):
    outcome = cli("convert", fill(tmp_path / "folder", dict.fromkeys(files, "x")), out)
    outcome.refused("holds no model that streamconv can read", told)
    assert_blames_no_sound_file(outcome.err.replace(str(tmp_path), ""))
    assert "with peft" not in outcome.err


def test_a_save_that_was_not_gathered(tmp_path):
    save_file({"model.embed_tokens.weight": np.ones(96)}, tmp_path / "model.safetensors")
    for folder in (CASES / "zero3_empty/hf", tmp_path):
        assert "ZeRO-3 or FSDP save looks like when it was not gathered" in refusal(model_folder, folder)
    torch_save(tmp_path / "pytorch_model.bin", [("model.embed_tokens.weight", np.ones((12, 8), "f4"))])
    assert "model.safetensors and pytorch_model.bin" in refusal(model_folder, tmp_path)


def test_sound_files_that_cannot_be_read_are_not_blamed(tmp_path):
    pytorch = CASES / "fused_split/hf/pytorch_model.bin"
    with (
        zipfile.ZipFile(pytorch) as plain,
        zipfile.ZipFile(tmp_path / "zip", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    cases = {
        "a PyTorch file, although": {"model.safetensors": pytorch.read_bytes()},
        "a safetensors file, although": {"pytorch_model.bin": save({"w": np.ones(2)})},
        "has been compressed": {"pytorch_model.bin": (tmp_path / "zip").read_bytes()},
        "header of 4": {"model.safetensors": save({"w": np.ones(2)}, {"note": "x" * 2**22})},
    }
    for number, (cause, files) in enumerate(cases.items()):
        message = refusal(model_folder, fill(tmp_path / str(number), files))
        assert cause in message
        assert_blames_no_sound_file(message)


@pytest.mark.parametrize("entry", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_that_is_cut_short_is_called_so(tmp_path, entry):
    save_as(tmp_path, entry, NEW)
    for size in ((tmp_path / entry).stat().st_size - 30, 100_000, 20):
        os.truncate(tmp_path / entry, size)
        assert f"{entry} is cut short" in refusal(model_folder, tmp_path)


def test_only_a_checkpoint_that_ends_early_is_cut_short():
    whole = record("w", np.ones(4, "f4"))
    found = [
        read_catalog(MemoryFile(content), BUDGET)
        for content in (whole, b"", whole[:-1], whole + bytes(9), whole + record("k" * 513, 1))
    ]
    assert [catalog.is_cut_short for catalog in found] == [False, True, True, False, False]
    assert [bool(catalog.damage) for catalog in found] == [False, True, True, True, True]
    assert_blames_no_sound_file(found[-1].damage)
    with pytest.raises(InputError, match="not an EasyLM checkpoint"):
        read_catalog(MemoryFile(b"\x81\xc5\x01\x00 and no more"), BUDGET)


def test_the_step_is_found_without_reading_past_it_or_any_data():
    step, weight = record("step", np.int32(7)), record("params/params/w", np.ones(100_000, "f4"))
    files = {"early": step + weight * 2, "late": weight + step, "none": weight, "cut": weight[:99]}
    with faulty_server(files) as server:
        steps = [read_step(open_file(f"{server.url}/{name}"), BUDGET) for name in files]
    assert steps == [7, 7, None, None]
    assert read_step(MemoryFile(b""), BUDGET) is None
    # The first 4 KiB of a remote file are always fetched. One weight has 400,000 bytes.
    assert sum(request.end - request.start for request in server.requests) < 20_000
    assert max(request.end for request in server.requests if request.path == "/early") < 5000


@pytest.mark.parametrize("command", ["convert", "to-easylm"])
def test_a_command_writes_the_same_from_four_parts_as_from_one(cli, meta, tmp_path, command):
    write_meta(tmp_path / "whole", MODEL, PARAMS, 1)
    for source in ("meta", "whole"):
        (tmp_path / f"from_{source}").mkdir()
        operands = tmp_path / source, tmp_path / f"from_{source}/out"
        assert cli(command, *operands).code == cli("verify", *operands).code == 0
    ours, theirs = (
        {name: content for name, content in contents(tmp_path / folder).items() if not name.endswith(".json")}
        for folder in ("from_meta", "from_whole")
    )
    assert ours == theirs != {}


def test_no_part_is_overwritten(cli, meta):
    before = contents(meta)
    cli("to-easylm", meta, meta / "consolidated.02.pth", "--overwrite").refused("consolidated.02.pth")
    assert contents(meta) == before


def test_strided_views_give_the_checkpoint_of_plain_ones(tmp_path):
    for name in ("hf", "clean"):
        streamconv.to_easylm(CASES / "fused_split" / name, tmp_path / name)
    assert (tmp_path / "hf").read_bytes() == (tmp_path / "clean").read_bytes()
