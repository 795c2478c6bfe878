"""PyTorch files whose CRCs show damage. Python's zipfile writes those CRCs here."""

import multiprocessing
import random
import zipfile
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import streamconv
from streamconv.formats.crc import CheckedFile, DamagedValuesError
from streamconv.storage.local_file import LocalFile
from streamconv.storage.temporary import MemoryFile
from tests.support import contents, model_files
from tests.support.checkpoints import naive_conversion, random_params, save_folder
from tests.support.faulty_server import faulty_server
from tests.support.lanes import shrink_buffers
from tests.support.meta import Strided, random_model, torch_save, write_meta

TENSORS = naive_conversion(random_params(layers=3, vocab=300, hidden=128, ffn=2000, head_dim=32), 32)
VICTIM = "model.layers.1.mlp.up_proj.weight"
BIN = "pytorch_model.bin"


def with_gaps(tensors):
    for name, value in tensors.items():
        wide = np.concatenate([value, np.ones_like(value)], -1)
        yield name, Strided.of(wide)._replace(shape=value.shape)


def by_columns(tensors):
    for name, value in tensors.items():
        yield name, Strided(value.T.reshape(-1), 0, value.shape, (1, len(value))[: value.ndim])


def in_one_storage(tensors):
    """Its last values belong to no tensor."""
    values = [value.reshape(-1) for value in tensors.values()]
    storage, first = np.concatenate([*values, values[0]]), 0
    for name, value in tensors.items():
        yield name, Strided.of(value)._replace(storage=storage, first=first)
        first += value.size


LAYOUTS = {"plain": dict.items, "gaps": with_gaps, "columns": by_columns, "shared": in_one_storage}


def bin_folder(folder, layout):
    (save_folder(folder, TENSORS) / "model.safetensors").unlink()
    torch_save(folder / BIN, LAYOUTS[layout](TENSORS))
    return folder


def damage(path, matrix, filler=b"\0"):
    """Overwrite a few values in the middle of this matrix."""
    content, middle = path.read_bytes(), len(matrix) // 2
    found = [content.find(line.tobytes()) for line in (matrix[middle, 8:16], matrix[middle : middle + 8, 8])]
    assert max(found) > 0
    path.write_bytes(content[: max(found)] + 16 * filler + content[max(found) + 16 :])


@pytest.mark.parametrize("seed", range(20))
def test_any_reads_in_any_order_add_up_to_zlibs_crc(seed):
    rng = random.Random(seed)
    content = rng.randbytes(rng.choice([30, 5000, 3_000_000]))
    start, end = sorted(rng.sample(range(len(content)), 2))
    reads = [(rng.randrange(len(content) // 2), rng.randrange(len(content) // 2) >> 2) for _ in range(40)]

    def read_and_check(crc):
        file = CheckedFile(MemoryFile.of(content), start, end, crc)
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda read: file.read(*read), reads))
        assert found == [content[offset : offset + length] for offset, length in reads]
        file.check_rest()

    read_and_check(zlib.crc32(content[start:end]))
    with pytest.raises(DamagedValuesError):
        read_and_check(zlib.crc32(content[start:end]) ^ 1 << rng.randrange(32))


@pytest.mark.parametrize("filler", [b"\0", b"\xff"], ids=["zeros", "NaN"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_command_names_the_file(cli, tmp_path, out, monkeypatch, layout, filler):
    source = bin_folder(tmp_path / "hf", layout)
    shrink_buffers(random.Random(layout), monkeypatch)
    streamconv.convert(source, tmp_path / "sound")
    streamconv.verify(source, tmp_path / "sound")
    damage(source / BIN, TENSORS[VICTIM], filler)
    for command in (
        ["convert", source, out],
        ["to-easylm", source, out],
        ["verify", source, tmp_path / "sound"],
        ["verify", tmp_path / "sound", source],
    ):
        cli(*command).refused(f"{source / BIN} is damaged")
        assert not out.exists()


@pytest.mark.parametrize("layout", ["gaps", "shared"])
def test_damage_that_no_tensor_covers(cli, tmp_path, out, layout):
    source = bin_folder(tmp_path / "hf", layout)
    streamconv.convert(source, tmp_path / "sound")
    content = bytearray((source / BIN).read_bytes())
    with zipfile.ZipFile(source / BIN) as archive:
        content[archive.getinfo("archive/data.pkl").header_offset - 1] ^= 1  # The last storage's last byte.
    (source / BIN).write_bytes(content)
    cli("convert", source, out).refused(f"{BIN} is damaged")
    cli("verify", source, tmp_path / "sound").refused(f"{BIN} is damaged")


def test_a_pickle_that_is_damaged_but_can_be_read(cli, tmp_path, out):
    source = bin_folder(tmp_path / "hf", "plain")
    content = (source / BIN).read_bytes()
    swapped = content.replace(b"layers.1.", b"layers.x.").replace(b"layers.2.", b"layers.1.")
    (source / BIN).write_bytes(swapped.replace(b"layers.x.", b"layers.2."))
    cli("convert", source, out).refused(f"{BIN} is damaged")


@pytest.mark.parametrize("layout", ["plain", "shared"])
@pytest.mark.parametrize(("name", "axis"), [("w1", 0), ("w2", 1)])
def test_the_damaged_one_of_metas_parts_is_named(cli, tmp_path, out, layout, name, axis):
    def save(path, tensors):
        torch_save(path, LAYOUTS[layout]({key: value.astype("f4") for key, value in tensors}))

    tensors, params = random_model(dim=128, ffn=512)
    source = write_meta(tmp_path / "meta", tensors, params, 4, save=save)
    context = "--set=max_position_embeddings=2048"
    assert cli("convert", source, tmp_path / "sound", context).code == 0
    matrix = tensors[f"layers.1.feed_forward.{name}.weight"].astype("f4")
    damage(source / "consolidated.02.pth", np.split(matrix, 4, axis)[2])
    for command, output in (("convert", out), ("to-easylm", out), ("verify", tmp_path / "sound")):
        cli(command, source, output, context).refused("consolidated.02.pth is damaged")


@pytest.mark.parametrize("layout", ["plain", "shared"])
def test_an_interrupted_conversion_keeps_no_damage(tmp_path, out, layout):
    class FirstTwoTasks(ThreadPoolExecutor):
        def submit(self, task, order, shard):
            if shard.name.startswith("model-00003"):
                self.shutdown()
                raise KeyboardInterrupt
            return super().submit(task, order, shard)

    source = bin_folder(tmp_path / "hf", layout)
    damage(source / BIN, TENSORS[VICTIM])
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert(source, out, executor=FirstTwoTasks(1))
    assert len(list(out.rglob("model-*"))) == (1 if layout == "plain" else 2)
    with pytest.raises(streamconv.InputError, match=f"{BIN} is damaged"):
        streamconv.convert(source, out)
    assert not list(out.rglob("model-*"))


def test_tasks_in_other_processes(tmp_path, out):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for layout in LAYOUTS:
            source = bin_folder(tmp_path / layout, layout)
            streamconv.convert(source, out / layout, executor=executor)
            assert model_files(out / layout) == model_files(out / "plain")
            damage(source / BIN, TENSORS[VICTIM])
            with pytest.raises(streamconv.InputError, match=f"{BIN} is damaged"):
                streamconv.convert(source, tmp_path / "damaged", executor=executor)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checking_takes_at_most_one_more_read(tmp_path, out, monkeypatch, layout):
    source, lengths, read_span = bin_folder(tmp_path / "hf", layout), [], LocalFile.read_span

    def counted(file, offset, length, buffer):
        lengths.append(length * file.name.endswith(BIN))
        return read_span(file, offset, length, buffer)

    monkeypatch.setattr(LocalFile, "read_span", counted)
    for command in streamconv.convert, streamconv.verify:
        command(source, out, on_progress=lambda done, _: done or lengths.clear())
        assert 0.9 < sum(lengths) / (source / BIN).stat().st_size <= 2


def test_from_a_url(cli, tmp_path, out):
    bin_folder(tmp_path / "sound", "shared")
    damage(bin_folder(tmp_path / "damaged", "shared") / BIN, TENSORS[VICTIM])
    with faulty_server(contents(tmp_path)) as server:
        cli("convert", f"{server.url}/damaged/", out).refused(f"/damaged/{BIN} is damaged")
        assert cli("convert", f"{server.url}/sound/", out).code == 0
