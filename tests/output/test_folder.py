"""What happens to the files that OUTPUT already holds, and to work left by another run."""

import errno
import fcntl
import itertools
import os
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamconv
from streamconv import InputError, SourceChangedError
from streamconv.storage.local_folder import LocalFolder
from tests.support import CASES, DATA, contents, fill
from tests.support.checkpoints import EPS_AND_THETA, FLAGS
from tests.support.states import visible

GQA = DATA / "gqa"
UNRELATED = {
    "README.md": b"mine",
    ".git/HEAD": b"ref",
    "adapter_model.safetensors": b"x",
    "flax_model.msgpack": b"y",
}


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
    assert "also holds adapter_model.safetensors" in outcome.err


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


def test_a_failed_conversion_leaves_the_old_model(run_folder, out):
    streamconv.convert(GQA, out, dtype="fp16")
    before = contents(out)
    with (run_folder / "streaming_params").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\xc0\x7f")  # A NaN in the last shard.
    with (
        ThreadPoolExecutor(1) as in_turn,
        pytest.raises(InputError, match=r"NaN.*finished shards were discarded"),
    ):
        streamconv.convert(run_folder, out, overwrite=True, executor=in_turn)
    assert contents(out) == before


def test_overwrite_never_destroys_the_source(cli, out):
    fill(out, {"pytorch_model.bin": (GQA / "streaming_params").read_bytes()})
    cli("convert", out / "pytorch_model.bin", out, "--overwrite", *FLAGS).refused("destroy the input")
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
    cli("convert", GQA, out, "--overwrite").refused("config.json is a folder")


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
    [
        {"dtype": "fp16"},
        {"rope_layout": "half"},
        {"settings": {"head_dim": 2, **EPS_AND_THETA}},
        {"allow_nonfinite": True},
    ],
)
def test_work_done_with_other_options_is_not_reused(cli, out, fresh, options):
    interrupt_before_publishing(GQA, out, **options)
    assert (
        "discarded 4 finished shards of an earlier attempt: it had other options"
        in cli("convert", GQA, out, "--quiet").err
    )
    assert contents(out) == fresh


def test_work_from_another_version_is_not_reused(out, monkeypatch):
    interrupt_before_publishing(GQA, out)
    monkeypatch.setattr("streamconv.output.proof.build_id", lambda: "another")
    assert streamconv.convert(GQA, out).resumed_shards == 0


def discarded(result):
    return [note for note in result.notes if "discarded" in note]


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
    result = streamconv.convert(run_folder, out)
    assert result.resumed_shards == 3
    assert discarded(result) == [
        "discarded 1 finished shard of an earlier attempt: the source's content has changed since then"
    ]
    streamconv.verify(run_folder, out)


def replace_by_rename(path):
    os.replace(shutil.copy(path, f"{path}.new"), path)


@pytest.mark.parametrize(
    ("change", "at_the_end"),
    [
        (rewrite_in_place, True),
        *itertools.product([replace_by_rename, os.unlink, lambda path: os.truncate(path, 9)], [False, True]),
    ],
)
def test_a_source_that_changes_fails_before_publishing(run_folder, out, change, at_the_end):
    def on_progress(done, total):
        if done == (total if at_the_end else 0):
            change(run_folder / "streaming_params")

    with pytest.raises(SourceChangedError, match="changed while"):
        streamconv.convert(run_folder, out, on_progress=on_progress)
    assert visible(contents(out)) == {}


def test_a_base_that_changes_fails_too(tmp_path, out):
    base = shutil.copy(DATA / "diff/base", tmp_path)
    with pytest.raises(InputError, match="base changed while"):
        streamconv.convert(
            DATA / "diff/diff",
            out,
            base=base,
            settings={"head_dim": 6, **EPS_AND_THETA},
            on_start=lambda _: os.utime(base, (1, 1)),
        )
    assert not out.exists()


def test_a_second_run_is_refused_while_the_first_lives(cli, out, fresh):
    def second_run(_):
        cli("convert", DATA / "sample", out, "--overwrite").refused("another streamconv command")

    streamconv.convert(GQA, out, on_start=second_run)
    assert contents(out) == fresh


TOUCHES = {
    "chmod": lambda path: path.chmod(0o400),
    "chown": lambda path: os.chown(path, -1, path.stat().st_gid),
    "ln": lambda path: os.link(path, f"{path}.link{len(os.listdir(path.parent))}"),
}


@pytest.mark.parametrize("touch", [*TOUCHES.values(), os.utime, replace_by_rename])
def test_touching_the_source_between_two_runs_keeps_the_shards(run_folder, out, fresh, touch):
    interrupt_before_publishing(run_folder, out)
    touch(run_folder / "streaming_params")
    result = streamconv.convert(run_folder, out)
    assert (result.resumed_shards, discarded(result), contents(out)) == (4, [], fresh)


@pytest.mark.parametrize("touch", TOUCHES)
def test_touching_the_source_meanwhile_asks_for_a_retry_that_keeps_every_shard(run_folder, out, fresh, touch):
    """The operating system shows these just as it shows a rewrite whose times were put back."""
    with pytest.raises(SourceChangedError) as failure:
        streamconv.convert(
            run_folder, out, on_start=lambda _: TOUCHES[touch](run_folder / "streaming_params")
        )
    assert failure.value.retry
    assert visible(contents(out)) == {}
    assert (streamconv.convert(run_folder, out).resumed_shards, contents(out)) == (4, fresh)


def test_a_run_that_is_refused_for_disk_space_discards_nothing(cli, out, monkeypatch):
    interrupt_before_publishing(GQA, out)
    before = contents(out)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=2**30, free=0))
    cli("convert", GQA, out, "--dtype=fp32").refused("not enough disk")
    assert contents(out) == before
    assert streamconv.convert(GQA, out).resumed_shards == 4


@pytest.mark.parametrize("moves", range(1, 8))
def test_an_old_model_restored_over_a_half_published_one_never_mixes_in(tmp_path, out, moves):
    streamconv.convert(GQA, tmp_path / "old", rope_layout="half", dtype="fp16")  # The same names and sizes.
    streamconv.convert(GQA, tmp_path / "new")
    shutil.copytree(tmp_path / "old", out)
    move, count = LocalFolder.move, itertools.count()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalFolder, "move", lambda *args: (1 / (moves - 1 - next(count)), move(*args)))
        streamconv.convert(GQA, out, overwrite=True)
    shutil.copytree(tmp_path / "old", out, dirs_exist_ok=True)
    streamconv.convert(GQA, out, overwrite=True)
    assert contents(out) == contents(tmp_path / "new")


def test_repeating_a_finished_run_checks_it_and_changes_nothing(cli, run_folder, out):
    def inodes():
        return {path.name: path.stat().st_ino for path in out.iterdir()}

    streamconv.convert(run_folder, out)
    before, kept = inodes(), shutil.copytree(out, out.with_name("kept"), copy_function=os.link)
    assert "already holds this conversion" in cli("convert", run_folder, out).out
    assert inodes() == before
    assert streamconv.convert(run_folder, out, overwrite=True).already_done
    assert inodes() == before
    rewrite_in_place(run_folder / "streaming_params")
    cli("convert", run_folder, out).refused("another model", "--overwrite")
    assert contents(out) == contents(kept)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (
            "chat_template.jinja",
            ["--tokenizer", CASES / "pad_token", "--chat-template", "chat_template.jinja"],
        ),
        ("config.json", ["--config", "config.json"]),
        ("config.json", ["--config", "."]),
        (
            "tokenizer_config.json",
            ["--tokenizer", ".", "--chat-template", CASES / "control_space/template.jinja"],
        ),
    ],
)
def test_overwrite_never_destroys_any_input(cli, out, monkeypatch, name, flags):
    fill(
        out,
        contents(CASES / "pad_token")
        | {"chat_template.jinja": "mine", "config.json": {"rope_theta": 10_000}},
    )
    if name == "tokenizer_config.json":
        (out / "chat_template.jinja").unlink()
    before = contents(out)
    monkeypatch.chdir(out)
    cli("convert", GQA, ".", "--overwrite", "--set=eos_token_id=257", *flags).refused(
        f"destroy the input {name}"
    )
    assert contents(out) == before


def test_a_tokenizer_folder_that_is_the_output_stays_whole(out):
    before = contents(CASES / "pad_token") | {"additional_chat_templates/x.jinja": b"x", "vocab.json": b"{}"}
    streamconv.convert(GQA, fill(out, before), tokenizer=out, overwrite=True, settings={"eos_token_id": 257})
    assert before.items() < contents(out).items()


@pytest.mark.parametrize(
    "link", [".streamconv-partial", ".streamconv-partial/" + "a" * 32, ".streamconv-partial/lock"]
)
def test_nothing_is_written_or_deleted_behind_a_link(cli, tmp_path, out, link):
    theirs = {"a" * 32 + "/x.ready": b"1", "x.ready": b"2"}
    (out / link).parent.mkdir(parents=True)
    (out / link).symlink_to(fill(tmp_path / "theirs", theirs))
    cli("convert", GQA, out, "--overwrite").refused("symbolic link")
    assert contents(tmp_path / "theirs") == theirs


def test_others_files_in_the_staging_folder_stay(out, fresh):
    theirs = {".streamconv-partial/notes/a": b"1", f".streamconv-partial/{'a' * 32}/notes": b"2"}
    streamconv.convert(GQA, fill(out, theirs))
    assert contents(out) == fresh | theirs


def test_an_adapter_in_the_output_is_refused_and_kept(cli, out):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    cli("convert", GQA, fill(out, adapter), "--overwrite").refused("adapter_config.json", "would apply")
    assert contents(out) == adapter


def test_a_file_system_without_flock(cli, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    cli("convert", GQA, out).refused("does not support flock")
    assert not out.exists()


@pytest.mark.parametrize("name", ["n" * 240, "\N{EURO SIGN}" * 83])
def test_the_longest_names(cli, tmp_path, fresh, name):
    streamconv.convert(GQA, tmp_path / name)
    assert contents(tmp_path / name) == fresh
    folder, back = DATA / "reverse_gqa/hf", tmp_path / "back"
    streamconv.to_easylm(folder, back / name)
    assert contents(back).keys() == {name, f"{name}.json"}
    assert (back / name).read_bytes() == (DATA / "reverse_gqa/model.easylm").read_bytes()
    cli("to-easylm", folder, back / ("n" * 252)).refused("too long", "Shorten it by 2", code=2)
