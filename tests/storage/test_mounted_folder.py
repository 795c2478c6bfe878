"""OUTPUT on a mount that only looks like a disk, such as gcsfuse's."""

import os

import pytest

import streamconv
from streamconv.basics import system
from streamconv.basics.memory import Budget
from tests.support import contents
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
