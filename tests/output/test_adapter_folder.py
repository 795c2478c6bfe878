"""The folder writer with the files of a PEFT adapter. Their content does not matter to it."""

import itertools
import os
from contextlib import suppress
from dataclasses import replace

import pytest

import streamconv
from streamconv import InputError, StorageError
from streamconv.basics.memory import Budget
from streamconv.engine.plan import Plan
from streamconv.output import folder_destination
from streamconv.output.folder import FolderDestination
from streamconv.output.writing import write
from streamconv.storage import open_file
from tests.support import DATA, contents, fill
from tests.support.states import visible

CONFIG, WEIGHTS, RECORD = "adapter_config.json", "adapter_model.safetensors", "streamconv.json"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Two Outputs with the same names and sizes, each with the files that it should give."""
    made = []
    for dtype in ("bf16", "fp16"):
        folder, seen = tmp_path_factory.mktemp(dtype), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "streamconv.output.FolderDestination",
                lambda *args, seen=seen: seen.append(args[1]) or FolderDestination(*args),
            )
            streamconv.convert(DATA / "gqa", folder, dtype=dtype)
        model, shard = seen[0], seen[0].plan.shards[0]
        small_files = {CONFIG: f'{{"made in": "{dtype}"}}'.encode(), RECORD: model.small_files[RECORD]}
        output = replace(model, plan=Plan((replace(shard, name=WEIGHTS),)), small_files=small_files)
        made.append((output, small_files | {WEIGHTS: (folder / shard.name).read_bytes()}))
    return made


def publish(output, folder, **changes):
    destination = folder_destination(str(folder), replace(output, **changes))
    return write(destination, Budget(None), on_start=lambda *_: None, on_progress=None)


def test_overwrite_replaces_an_adapter_by_an_adapter(adapters, out):
    (old, old_files), (new, new_files) = adapters
    assert publish(old, out).changed_output
    assert not publish(old, out).changed_output
    with pytest.raises(InputError, match=r"another adapter.*--overwrite"):
        publish(new, out)
    assert contents(out) == old_files
    publish(new, fill(out, {"adapter_model.bin": b"older", "README.md": b"mine"}), overwrite=True)
    assert contents(out) == new_files | {"README.md": b"mine"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model-00001-of-00002.bin"])
def test_an_adapter_is_never_put_beside_a_model(adapters, out, name):
    with pytest.raises(InputError, match=f"holds a model \\({name}\\)"):
        publish(adapters[0][0], fill(out, {name: b"theirs"}), overwrite=True)
    assert contents(out) == {name: b"theirs"}


def test_the_config_is_there_only_while_its_own_weights_are(adapters, tmp_path):
    (_, old_files), (new, new_files) = adapters
    for nth in itertools.count(1):
        out, calls = fill(tmp_path / str(nth), old_files), itertools.count(1)

        def failing(call, nth=nth, calls=calls):
            return lambda *args: call(*args) if next(calls) < nth else os.stat("")

        with pytest.MonkeyPatch.context() as patch, suppress(OSError, StorageError):
            for name in ("replace", "unlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            publish(new, out, overwrite=True)
            break
        files = visible(contents(out))
        assert CONFIG not in files or files in (old_files, new_files)
        publish(new, out, overwrite=True)
        assert contents(out) == new_files
    assert nth > 8


def test_a_folder_that_holds_the_source_is_refused_even_if_its_shards_are_right(adapters, out):
    output, files = adapters[0]
    fill(out, {WEIGHTS: files[WEIGHTS]})
    with pytest.raises(InputError, match=f"would destroy the input {WEIGHTS}"):
        publish(output, out, sources=[*output.sources, open_file(str(out / WEIGHTS))])
    assert list(contents(out)) == [WEIGHTS]
