"""Real processes against their memory caps, and input at the stated limits."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import streamconv
from benchmarks import measure
from benchmarks.measure import MIB
from benchmarks.synthetic import SETTINGS as WIDE_FLAGS
from benchmarks.synthetic import Checkpoint
from streamconv.basics import system
from streamconv.basics.memory import Budget
from streamconv.families.rules import Sizes
from streamconv.formats.checkpoint import read_catalog
from streamconv.storage import open_file
from tests.support import COMMAND, DATA, fill
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, save
from tests.support.spm import many_pieces, model_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")


def peak_and_refusal(*args):
    """The command may fail, but only with a message."""
    report = "import atexit, sys; from streamconv import system; from streamconv.cli.main import main\n"
    report += "atexit.register(lambda: print(system.process_memory().peak)); sys.exit(main())"
    finished = subprocess.run(
        [sys.executable, "-c", report, *map(str, args), "--quiet"], capture_output=True, text=True
    )
    assert finished.stderr.count("\n") == bool(finished.returncode), finished.stderr
    return int(finished.stdout.split()[-1]) / MIB, finished.stderr


@pytest.fixture
def on_a_disk(tmp_path):
    try:
        measure.cached_bytes(__file__)
    except OSError:
        pytest.skip("this kernel has no cachestat")
    if system.is_tmpfs(tmp_path):
        pytest.skip("the temporary folder is a tmpfs")


def test_every_command_keeps_to_64_mib_in_all(tmp_path, out, on_a_disk):
    keep_to_64_mib(tmp_path, out, direct=True)


def keep_to_64_mib(tmp_path, out, direct):
    sizes = Sizes(vocab=32_000, hidden=2048, ffn=5504, layers=1, query_width=2048, kv_width=2048)
    source = Checkpoint(sizes).write(tmp_path / "model")
    fill(tmp_path, {"spm": model_of(many_pieces(32_000))})
    start = "import os, sys; del os.O_DIRECT; from streamconv.cli.main import main; sys.exit(main())"
    for args in (
        ["convert", source, out, *WIDE_FLAGS, "--tokenizer", tmp_path / "spm"],
        ["verify", source, out],
        ["to-easylm", out, tmp_path / "back"],
        ["score", out, "--ids", *range(300)],
    )[: 4 if direct else 2]:
        measure.make_cold(tmp_path, pause=0)
        program = COMMAND if direct else [sys.executable, "-c", start]
        assert (
            measure.measure([*program, *args, "--max-memory=64MiB", "--quiet"], tmp_path).peak_bytes
            <= 64 * MIB
        ), args[0]


def test_a_text_too_long_for_memory_scores_the_same_through_a_temporary_file(tmp_path, out, monkeypatch):
    source = save(tmp_path / "model", random_params(hidden=4096, ffn=8))
    streamconv.convert(source, out, settings=SETTINGS)
    ids = [token % 7 for token in range(2000)]
    in_memory = streamconv.score(out, ids=ids, max_memory="1GiB")
    in_a_file = streamconv.score(out, ids=ids, max_memory="70MiB")
    assert in_a_file.loss == pytest.approx(in_memory.loss, rel=1e-5)
    monkeypatch.setattr(system, "is_tmpfs", lambda _: True)
    with pytest.raises(streamconv.UsageError, match="Files on a tmpfs are memory too"):
        streamconv.score(out, ids=ids, max_memory="70MiB")


@pytest.mark.parametrize("command", ["convert", "inspect", "verify", "score", "to-easylm"])
def test_too_little_memory_is_refused_with_a_value_that_works(tmp_path, out, command):
    streamconv.convert(DATA / "sample", out)
    operands = {
        "convert": [DATA / "sample", tmp_path / "new"],
        "inspect": [DATA / "sample"],
        "verify": [DATA / "sample", out],
        "score": [out, "--ids", "1,2"],
        "to-easylm": [out, tmp_path / "new"],
    }
    base = [*COMMAND, command, *operands[command], "--max-memory"]
    refusal = subprocess.run([*base, "20m"], capture_output=True, text=True)
    assert refusal.returncode == (1 if command == "inspect" else 2)
    least = int(re.search(r"least that works is (\d+)MiB", refusal.stderr + refusal.stdout)[1])
    assert subprocess.run([*base, f"{least - 6}MiB"], capture_output=True).returncode
    assert subprocess.run([*base, f"{least}MiB"], capture_output=True).returncode == 0


def test_a_vocabulary_past_the_limit(cli, tmp_path, out):
    sizes = Sizes(vocab=12_800_000, hidden=8, ffn=8, layers=1, query_width=8, kv_width=8)
    cli("convert", Checkpoint(sizes, row_step=2**40).write(tmp_path / "model"), out, *FLAGS).refused(
        "over the limit"
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_is_found_less_what_others_hold(cli, tmp_path, out, monkeypatch, version):
    group, limit, used = [
        ("4:cpu,memory:/a/b", "memory/a/memory.limit_in_bytes", "total_rss"),
        ("0::/a/b", "a/memory.max", "anon"),
    ][version - 1]
    fill(tmp_path, {"proc/self/cgroup": f"{group}\n", f"cgroup/{limit}": str(2**30)})
    (tmp_path / "proc/self/status").symlink_to("/proc/self/status")
    monkeypatch.setattr(system, "PROC", tmp_path / "proc")
    monkeypatch.setattr(system, "CGROUPS", tmp_path / "cgroup")
    others = 2**30 - 20 * MIB + system.process_memory().anonymous
    fill(tmp_path, {f"cgroup/{os.path.dirname(limit)}/memory.stat": f"{used} {others}\n"})
    cli("convert", DATA / "gqa", out).refused("that this container has free", code=2)
    fill(tmp_path, {f"cgroup/{os.path.dirname(limit)}/memory.stat": f"{used} 0\n"})
    assert cli("convert", DATA / "gqa", out).code == 0


def in_a_container(tmp_path, monkeypatch, files):
    fill(tmp_path, {"proc/self/cgroup": "0::/\n"} | {f"cgroup/{name}": text for name, text in files.items()})
    monkeypatch.setattr(system, "PROC", tmp_path / "proc")
    monkeypatch.setattr(system, "CGROUPS", tmp_path / "cgroup")


@pytest.mark.parametrize("limits", [("max", 660 * MIB), (660 * MIB, "max"), (2**31, 660 * MIB)])
def test_what_the_calling_program_holds_in_a_container_is_not_free(tmp_path, monkeypatch, limits):
    files = {"memory.max": f"{limits[0]}\n", "memory.high": f"{limits[1]}\n"}
    in_a_container(tmp_path, monkeypatch, files | {"memory.stat": f"anon {600 * MIB}\n"})
    monkeypatch.setattr(system, "process_memory", lambda: system.ProcessMemory(*[700 * MIB] * 2, 600 * MIB))
    assert 50 * MIB < Budget(None).spare(0) <= 60 * MIB
    with pytest.raises(streamconv.UsageError, match="this container has free"):
        Budget(2**30).spare(61 * MIB)


def test_many_tensors_are_refused_once_with_the_need_of_them_all(tmp_path, monkeypatch):
    source = save(tmp_path / "model", {f"weight/{number}": np.zeros(1) for number in range(1500)})
    monkeypatch.setattr(system, "process_memory", lambda: system.ProcessMemory(*[36 * MIB] * 3))
    with pytest.raises(streamconv.UsageError, match="1,500 tensors") as refusal:
        read_catalog(open_file(str(source)), Budget(45 * MIB))
    named = int(re.findall(r"(\d+)MiB", str(refusal.value))[-1])
    assert len(read_catalog(open_file(str(source)), Budget(named * MIB)).arrays) == 1500


def test_files_on_a_tmpfs_count(cli, tmp_path, out, monkeypatch):
    assert system.is_tmpfs("/dev/shm/absent/below")
    monkeypatch.setattr(system, "is_tmpfs", lambda _: True)
    source = Checkpoint(Sizes(32_000, 1024, 8, 1, 1024, 1024), row_step=2**40).write(tmp_path / "model")
    outcome = cli("convert", source, out, *FLAGS, "--max-memory=128m", "--json")
    outcome.refused("Files on a tmpfs are memory too", code=2)
    assert (json.loads(outcome.out)["error"]["type"], out.exists()) == ("UsageError", False)
    least = re.search(r"least that works is (\d+MiB)", outcome.err)[1]
    streamconv.convert(source, out, settings=SETTINGS, max_memory=least)
