"""SOURCE and OUTPUT on a mount that only looks like a disk, such as gcsfuse's."""

import errno
import os
import threading
from itertools import pairwise

import pytest

import streamconv
from streamconv.basics import system
from streamconv.basics.memory import Budget
from tests.support import DATA, contents
from tests.support.checkpoints import SETTINGS, random_params, save


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux")
@pytest.mark.parametrize("command", [streamconv.convert, streamconv.to_easylm])
def test_each_file_there_is_written_in_order_and_none_is_nameless(tmp_path, out, monkeypatch, command):
    source = save(tmp_path / "model", random_params(vocab=9000, hidden=512, layers=1, head_dim=128))
    command(source, tmp_path / "plain/model", settings=SETTINGS)
    ends, pwrite = {}, os.pwrite

    def in_order(descriptor, data, offset):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        count = pwrite(descriptor, data, offset)
        if path.startswith(str(out)):
            assert (offset, os.path.exists(path)) == (ends.get(path, 0), True)
            ends[path] = offset + count
        return count

    monkeypatch.setattr(os, "pwrite", in_order)
    monkeypatch.setattr(system, "file_system", lambda path: "fuse.gcsfuse" if str(out) in path else "ext4")
    monkeypatch.setattr(Budget, "spare", lambda _, least: least)  # So that the head is spilled.
    command(source, out / "model", settings=SETTINGS)
    assert contents(out) == contents(tmp_path / "plain")
    assert sum(ends.values()) == sum(map(len, contents(out).values()))


def test_a_source_on_gcsfuse_is_read_in_order_on_one_descriptor(tmp_path, out, monkeypatch):
    source = save(tmp_path / "model", random_params(vocab=9000, hidden=512, layers=1, head_dim=128))
    streamconv.convert(source, tmp_path / "plain", settings=SETTINGS)
    reads, preadv = [], os.preadv

    def noted(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        if (
            count > 4096
            and threading.current_thread() is not threading.main_thread()
            and os.path.samestat(os.fstat(descriptor), source.stat())
        ):
            reads.append((descriptor, offset, offset + count))
        return count

    monkeypatch.setattr(os, "preadv", noted)
    monkeypatch.delattr(os, "O_DIRECT", raising=False)  # Unlike FUSE, a disk allows it only for whole blocks.
    monkeypatch.setattr(system, "file_system", lambda path: "fuse.gcsfuse" if path == str(source) else "ext4")
    streamconv.convert(source, out, settings=SETTINGS)
    assert contents(out) == contents(tmp_path / "plain")
    assert len({descriptor for descriptor, *_ in reads}) == 1
    assert sum(now[1] < last[2] for last, now in pairwise(reads)) <= 1


def test_a_mount_that_cannot_rename_is_refused_before_any_work(cli, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(system, "file_system", lambda path: "fuse" if str(out) in path else "ext4")
    monkeypatch.setattr(os, "replace", refuse)
    outcome = cli("convert", DATA / "gqa", out)
    outcome.refused("cannot rename", "s3://")
    assert (outcome.err.count("\n"), out.exists()) == (1, False)
