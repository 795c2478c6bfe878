"""A tokenizer in a subfolder beside a checkpoint. The content of its files does not matter to the writer."""

import hashlib
import itertools
import json
from contextlib import suppress
from dataclasses import replace

import pytest

import streamconv
from streamconv import InputError, StorageError
from streamconv.formats.json_file import serialize
from streamconv.output.single_file import file_destination
from tests.output.test_crashes import Faults
from tests.support import DATA, contents, fill
from tests.support.states import visible

SUBFOLDER = "model.easylm.tokenizer"
OLD = {"tokenizer.json": b"old", "tokenizer_config.json": b"old config", "chat_template.jinja": b"old"}
NEW = {"tokenizer.json": b"new", "tokenizer_config.json": b"new config"}


def import_with(tokenizer, folder, **options):
    """`to-easylm`, with these files added to its output and to its record."""
    files = {f"{SUBFOLDER}/{name}": content for name, content in tokenizer.items()}

    def destination(location, output):
        document = json.loads(output.small_files["model.easylm.json"])
        for path, content in files.items():
            document["streamconv"]["sha256"][path] = hashlib.sha256(content).hexdigest()
        small_files = {"model.easylm.json": serialize(document), **files}
        return file_destination(location, replace(output, small_files=small_files))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streamconv.output.publish.file_destination", destination)
        return streamconv.to_easylm(DATA / "reverse_gqa/hf", f"{folder}/model.easylm", **options)


def test_it_is_added_and_replaced_while_the_checkpoint_stays(out):
    import_with({}, out)
    inode = (out / "model.easylm").stat().st_ino
    for tokenizer in (OLD, NEW):
        import_with(tokenizer, out, overwrite=tokenizer is NEW)
        assert contents(out / SUBFOLDER) == tokenizer
        assert import_with(tokenizer, out).already_done
    import_with({}, out, overwrite=True)
    assert (contents(out / SUBFOLDER), (out / "model.easylm").stat().st_ino) == (NEW, inode)


@pytest.mark.parametrize("theirs", ["tokenizer_config.json", "special_tokens_map.json"])
def test_an_edited_or_added_file_takes_overwrite_and_unrelated_ones_stay(out, theirs):
    import_with(OLD, out)
    fill(out / SUBFOLDER, {theirs: b"mine", "notes.txt": b"mine"})
    before = contents(out)
    with pytest.raises(InputError, match=rf"this model's weights.* {SUBFOLDER}/{theirs}"):
        import_with(NEW, out)
    assert contents(out) == before
    import_with(NEW, out, overwrite=True)
    assert contents(out / SUBFOLDER) == NEW | {"notes.txt": b"mine"}


def test_a_tokenizer_that_we_neither_wrote_nor_write_stays(out):
    import_with({}, fill(out / SUBFOLDER, OLD).parent, overwrite=True)
    assert contents(out / SUBFOLDER) == OLD


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        (SUBFOLDER, "is a file or a link"),
        (f"{SUBFOLDER}/tokenizer.json/x", "tokenizer.json is a folder"),
        (f"{SUBFOLDER}/additional_chat_templates/x.jinja", "would load with the new tokenizer"),
    ],
)
def test_what_is_in_the_way_is_refused_before_any_work(out, obstacle, message):
    with pytest.raises(InputError, match=message):
        import_with(NEW, fill(out, {obstacle: b"mine"}), overwrite=True, on_start=pytest.fail)
    assert contents(out) == {obstacle: b"mine"}


def test_nothing_is_replaced_behind_a_link(tmp_path, out):
    out.mkdir()
    (out / SUBFOLDER).symlink_to(fill(tmp_path / "shared", OLD))
    with pytest.raises(InputError, match="is a file or a link"):
        import_with(NEW, out, overwrite=True)
    assert contents(tmp_path / "shared") == OLD


@pytest.mark.parametrize("options", [{"overwrite": True}, {"dtype": "fp16", "overwrite": True}])
def test_old_and_new_files_never_mix_and_the_same_command_finishes(tmp_path, options):
    import_with(OLD, tmp_path / "old")
    import_with(NEW, tmp_path / "new", **options)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for nth in itertools.count(1):
        out = fill(tmp_path / str(nth), old)
        with pytest.MonkeyPatch.context() as patch, suppress(StorageError):
            faults = Faults(patch, nth, fatal=True, calls=("replace", "unlink"))
            import_with(NEW, out, **options)
        files = visible(contents(out))
        assert files.items() <= old.items() or files.items() <= new.items()
        if f"{SUBFOLDER}/tokenizer.json" in files:
            assert contents(out / SUBFOLDER) in (OLD, NEW)
        import_with(NEW, out, **options)
        assert visible(contents(out)) == new
        if faults.calls < nth:
            break
    assert nth > 10
