"""What happens to the files that OUTPUT already holds, and to work left by another run."""

import os
import shutil

import pytest

import streamconv
from streamconv import InputError, SourceChangedError
from streamconv.storage.local_folder import LocalFolder
from tests.support import DATA, contents

GQA = DATA / "gqa"
UNRELATED = {
    "README.md": b"mine",
    ".git/HEAD": b"ref",
    "adapter_model.safetensors": b"x",
    "flax_model.msgpack": b"y",
}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture
def fresh(tmp_path):
    streamconv.convert(GQA, tmp_path / "fresh")
    return contents(tmp_path / "fresh")


def test_converting_into_the_run_folder_itself(cli, run_folder, fresh, monkeypatch):
    fill(run_folder, UNRELATED)
    before = contents(run_folder)
    monkeypatch.chdir(run_folder)
    outcome = cli("convert", "./", "./")
    assert contents(run_folder) == before | fresh
    assert "keeps adapter_model.safetensors" in outcome.err


@pytest.mark.parametrize(
    "old",
    [
        "model.safetensors",
        "model-00001-of-00009.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model-00001-of-00002.bin",
        "pytorch_model.bin.index.json",
        "config.json",
    ],
)
def test_an_old_model_needs_overwrite_and_then_leaves_nothing_stale(cli, out, fresh, old):
    fill(out, UNRELATED | {old: b"old"})
    cli("convert", GQA, out).refused(old, "--overwrite")
    assert contents(out) == UNRELATED | {old: b"old"}
    assert cli("convert", GQA, out, "--overwrite").code == 0
    assert contents(out) == UNRELATED | fresh


def test_a_failed_conversion_leaves_the_old_model(cli, run_folder, out):
    streamconv.convert(GQA, out)
    before = contents(out)
    with (run_folder / "streaming_params").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\xc0\x7f")  # A NaN in the last shard.
    cli("convert", run_folder, out, "--overwrite").refused("NaN")
    assert contents(out) == before


def test_overwrite_never_destroys_the_source(cli, out):
    fill(out, {"pytorch_model.bin": (GQA / "streaming_params").read_bytes()})
    cli("convert", out / "pytorch_model.bin", out, "--overwrite", "--set=head_dim=6").refused(
        "destroy the input"
    )
    assert os.listdir(out) == ["pytorch_model.bin"]


def test_overwrite_replaces_links_and_not_what_they_point_to(tmp_path, out, fresh):
    fill(tmp_path, {"blob": b"shared"})
    out.mkdir()
    for name in ("config.json", "model-00001-of-00004.safetensors"):
        (out / name).symlink_to(tmp_path / "blob")
    (out / "generation_config.json").symlink_to(tmp_path / "nowhere")
    streamconv.convert(GQA, out, overwrite=True)
    assert (contents(out), (tmp_path / "blob").read_bytes()) == (fresh, b"shared")


def test_output_that_cannot_be_a_model_folder(cli, tmp_path, out):
    fill(tmp_path, {"file": b"", "out/config.json/x": b""})
    cli("convert", GQA, tmp_path / "file").refused("is a file")
    cli("convert", GQA, tmp_path / "file/below").refused("Not a directory")
    cli("convert", GQA, out, "--overwrite").refused("folder named config.json")


def interrupt_before_publishing(source, out, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalFolder, "write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        streamconv.convert(source, out, **options)


def test_finished_shards_are_kept_and_others_redone(run_folder, out, fresh):
    interrupt_before_publishing(run_folder, out)
    first, second, third, _ = sorted(out.glob(".*/*/*"))
    first.unlink()
    os.truncate(second, 5000)
    kept, progress = third.stat().st_ino, []
    result = streamconv.convert(
        run_folder, out, max_memory="100m", on_progress=lambda *pair: progress.append(pair)
    )
    assert (result.resumed_shards, contents(out)) == (2, fresh)
    assert (out / "model-00003-of-00004.safetensors").stat().st_ino == kept
    assert 0 < progress[0][0] < progress[-1][0] == progress[-1][1]


@pytest.mark.parametrize(
    "options",
    [{"dtype": "fp16"}, {"rope_layout": "half"}, {"settings": {"head_dim": 2}}, {"allow_nonfinite": True}],
)
def test_work_done_with_other_options_is_not_reused(out, fresh, options):
    interrupt_before_publishing(GQA, out, **options)
    assert (streamconv.convert(GQA, out).resumed_shards, contents(out)) == (0, fresh)


def test_work_from_another_version_is_not_reused(out, monkeypatch):
    interrupt_before_publishing(GQA, out)
    monkeypatch.setattr("streamconv.commands.survey.build_id", lambda: "another")
    assert streamconv.convert(GQA, out).resumed_shards == 0


def rewrite_in_place(path):
    """The same size, and even the same modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"\x11\x22\x33\x22")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_work_from_an_earlier_save_is_not_reused(run_folder, out):
    interrupt_before_publishing(run_folder, out)
    rewrite_in_place(run_folder / "streaming_params")
    assert streamconv.convert(run_folder, out).resumed_shards == 0
    streamconv.verify(run_folder, out)


def replace_by_rename(path):
    os.replace(shutil.copy(path, f"{path}.new"), path)


@pytest.mark.parametrize(
    "change", [rewrite_in_place, replace_by_rename, os.unlink, lambda path: os.truncate(path, 9)]
)
@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_source_that_changes_fails_before_publishing(run_folder, out, change, at_the_end):
    def on_progress(done, total):
        if done == (total if at_the_end else 0):
            change(run_folder / "streaming_params")

    with pytest.raises(SourceChangedError, match="changed while"):
        streamconv.convert(run_folder, out, on_progress=on_progress)
    assert not out.exists()


def test_a_base_that_changes_fails_too(tmp_path, out):
    base = shutil.copy(DATA / "diff/base", tmp_path)
    with pytest.raises(InputError, match="base changed while"):
        streamconv.convert(
            DATA / "diff/diff",
            out,
            base=base,
            settings={"head_dim": 6},
            on_start=lambda _: os.utime(base, (1, 1)),
        )
    assert not out.exists()


def test_a_second_run_is_refused_while_the_first_lives(cli, out, fresh):
    def second_run(_):
        cli("convert", DATA / "sample", out, "--overwrite").refused("another streamconv run")

    streamconv.convert(GQA, out, on_start=second_run)
    assert contents(out) == fresh
