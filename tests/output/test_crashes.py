"""Fail writes, syncs and renames in turn, cut the power, and kill real processes.

These try some of the moments. tests/full/output/test_every_crash.py tries them all.
"""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import streamconv
from streamconv import StorageError
from tests.support import DATA, contents
from tests.support.states import assert_old_new_or_nothing, visible

SOURCE = DATA / "tied"
CALLS = ("pwrite", "ftruncate", "fsync", "replace", "unlink", "mkdir", "rmdir")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    streamconv.convert(SOURCE, folder)
    return contents(folder)


@pytest.fixture(scope="module", params=["empty", "same names", "single file"])
def old(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    if request.param != "empty":
        streamconv.convert(SOURCE, folder, dtype="fp16")
    if request.param == "single file":  # With other models hidden behind it.
        (folder / "model.safetensors").write_text("the one that loads")
        (folder / "pytorch_model.bin").write_text("an older one")
    return contents(folder)


def reset(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)


class Faults:
    """Fails the Nth call. If `fatal`, all later ones fail too, as when the process or the disk is gone."""

    def __init__(self, patch, nth, fatal, calls=CALLS):
        self.calls, self._lock = 0, threading.Lock()
        for name in calls:
            patch.setattr(os, name, self._wrap(getattr(os, name), nth, fatal))

    def _wrap(self, call, nth, fatal):
        def faulty(*args, **kwargs):
            with self._lock:
                self.calls += 1
                if self.calls == nth or (fatal and self.calls > nth):
                    code = errno.EIO if fatal else errno.ENOSPC
                    raise OSError(code, os.strerror(code))
            return call(*args, **kwargs)

        return faulty


def fail_calls_in_turn(out, old, new, fatal, step):
    """Returns how many shards the attempts after the failures kept."""
    resumed = set()
    for nth in itertools.count(1, step):
        reset(out, old)
        with pytest.MonkeyPatch.context() as patch:
            faults = Faults(patch, nth, fatal)
            try:
                streamconv.convert(SOURCE, out, overwrite=bool(old))
                failed = False
            except StorageError:
                failed = True
        assert_old_new_or_nothing(contents(out), old, new)
        if failed:
            resumed.add(streamconv.convert(SOURCE, out, overwrite=bool(old)).resumed_shards)
            assert contents(out) == new
        assert visible(contents(out)) == new
        if faults.calls < nth:
            break
    assert nth > 60
    return resumed


@pytest.mark.parametrize("old", ["same names"], indirect=True)
def test_calls_fail_in_turn(out, old, new):
    assert fail_calls_in_turn(out, old, new, fatal=True, step=7) >= {0, 3}


def test_a_power_cut_may_lose_any_changes_since_the_last_sync(out, old, new, monkeypatch):
    reset(out, old)
    durable, pending, synced_files, states = dict(old), [], set(), []
    fsync, replace, unlink = os.fsync, os.replace, os.unlink

    def changed(name, content):
        pending.append((name, content))
        for kept in itertools.product([False, True], repeat=len(pending)):
            state = durable | dict(itertools.compress(pending, kept))
            states.append({name: content for name, content in state.items() if content is not None})

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            synced_files.add(status.st_ino)
        elif os.path.samestat(status, out.stat()):
            durable.update(pending)
            pending.clear()
        fsync(descriptor)

    def record_replace(source, target):
        assert os.stat(source).st_ino in synced_files
        if Path(target).parent == out:
            changed(Path(target).name, Path(source).read_bytes())
        replace(source, target)

    def record_unlink(path, **kwargs):
        if Path(path).parent == out:
            changed(Path(path).name, None)
        unlink(path, **kwargs)

    for name, recorder in {"fsync": record_sync, "replace": record_replace, "unlink": record_unlink}.items():
        monkeypatch.setattr(os, name, recorder)
    streamconv.convert(SOURCE, out, overwrite=True)
    assert (pending, states[-1]) == ([], new)
    for state in states:
        assert_old_new_or_nothing(state, old, new)


# The real command, which says so and hangs at its Nth call of one function in os.
STALLED = """
import itertools, os, sys, time
from streamconv.cli.main import main
name, nth, count = sys.argv[1], int(sys.argv[2]), itertools.count(1)
call = getattr(os, name)
def stalled(*args, **kwargs):
    if next(count) == nth:
        print("stalled", flush=True)
        time.sleep(600)
    return call(*args, **kwargs)
setattr(os, name, stalled)
sys.exit(main(sys.argv[3:]))
"""


def stalled_run(out, call, nth, *flags):
    command = [sys.executable, "-c", STALLED, call, str(nth), "convert", SOURCE, out, "--quiet", *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "stalled\n"
    return process


def kill_and_resume(cli, out, old, new, call, nth):
    reset(out, old)
    flags = ["--overwrite"] if old else []
    with stalled_run(out, call, nth, *flags) as process:
        refusal = cli("convert", SOURCE, out, *flags)
        process.kill()
    refusal.refused("another streamconv command")
    assert_old_new_or_nothing(contents(out), old, new)
    assert cli("convert", SOURCE, out, *flags).code == 0
    assert contents(out) == new


@pytest.mark.parametrize("old", ["same names"], indirect=True)
@pytest.mark.parametrize(("call", "nth"), [("pwrite", 15), ("replace", 11)])
def test_a_killed_process(cli, out, old, new, call, nth):
    kill_and_resume(cli, out, old, new, call, nth)


@pytest.mark.parametrize(
    ("number", "nth"),
    [(signal.SIGINT, 2), (signal.SIGTERM, 4)],
    ids=["a worker is stuck", "the main thread waits"],
)
def test_a_signal_stops_it_and_says_how_to_go_on(out, new, number, nth):
    with stalled_run(out, "replace", nth) as process:
        process.send_signal(number)
        _, said = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert said.startswith("streamconv: stopped. Run the same command again")
    assert said.count("\n") == 1
    assert streamconv.convert(SOURCE, out).resumed_shards == nth - 1
    assert contents(out) == new
