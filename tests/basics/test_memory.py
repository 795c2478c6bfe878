"""Real processes against their memory caps, and input at the stated limits."""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamconv
from benchmarks import measure
from benchmarks.measure import MIB
from benchmarks.synthetic import SETTINGS as WIDE_FLAGS
from benchmarks.synthetic import Checkpoint
from streamconv.basics import system
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import GIB
from streamconv.engine import tasks
from streamconv.families.rules import Sizes
from streamconv.formats.checkpoint import read_catalog
from streamconv.storage import open_file
from tests.support import COMMAND, DATA, fill
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, save, save_metadata
from tests.support.faulty_server import faulty_server
from tests.support.hollow import hollow_checkpoint
from tests.support.spm import many_pieces, model_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")


def peak_and_refusal(*args):
    """The command may fail, but only with a message."""
    report = (
        "import atexit, sys; from streamconv.basics import system; from streamconv.cli.main import main\n"
    )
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
    assert (Budget(None).allowed, Budget(2**30).spare(0)) == (24 * MIB, 56 * MIB)
    with pytest.raises(streamconv.UsageError, match="this container has free"):
        Budget(2**30).spare(61 * MIB)


def test_a_limit_that_only_memory_stat_shows_is_found(tmp_path, monkeypatch):
    """As on ECS, where the task has the limit and the container sees only its own folder."""
    statistics = f"hierarchical_memory_limit {512 * MIB}\ntotal_rss {40 * MIB}\ntotal_shmem {2 * MIB}\n"
    files = {"memory/memory.limit_in_bytes": "9223372036854771712\n", "memory/memory.stat": statistics}
    in_a_container(tmp_path, monkeypatch, files)
    fill(tmp_path, {"proc/self/cgroup": "9:memory:/ecs/task/container\n"})
    monkeypatch.setattr(system, "process_memory", lambda: system.ProcessMemory(*[30 * MIB] * 3))
    assert system.container_room() == 500 * MIB
    fill(tmp_path, {"cgroup/memory/memory.stat": "hierarchical_memory_limit 9223372036854771712\n"})
    assert system.container_room() is None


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


@pytest.mark.parametrize("command", [streamconv.convert, streamconv.to_easylm])
@pytest.mark.parametrize("stack_axis", [None, 1])
def test_on_a_tmpfs_the_named_budget_works_and_so_does_any_larger(tmp_path, monkeypatch, command, stack_axis):
    """Layers that lie side by side share a temporary file, which grows with the budget."""
    machine_with(monkeypatch, 24 * GIB)
    monkeypatch.setattr(system, "is_tmpfs", lambda _: True)
    sizes = Sizes(vocab=100, hidden=512, ffn=4096, layers=12, query_width=512, kv_width=512)
    source = Checkpoint(sizes, stack_axis=stack_axis, row_step=2**40).write(tmp_path / "model")

    def stop_at_the_schedule(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("streamconv.output.writing.write_shards", stop_at_the_schedule)
    with pytest.raises(streamconv.UsageError, match="tmpfs") as refusal:
        command(source, tmp_path / "out", settings=SETTINGS, max_memory="64m")
    least = int(re.search(r"least that works is (\d+)MiB", str(refusal.value))[1])
    for more in (0, 1, 5, 20, 80):
        with pytest.raises(KeyboardInterrupt):
            command(source, tmp_path / "out", settings=SETTINGS, max_memory=(least + more) * MIB)


def machine_with(monkeypatch, free, container=None):
    monkeypatch.setattr(system, "available_memory", lambda: free)
    monkeypatch.setattr(system, "container_room", lambda: container)
    monkeypatch.setattr(system, "process_memory", lambda: system.ProcessMemory(*[36 * MIB] * 3))


@pytest.mark.parametrize(
    ("layer", "free", "container", "given", "allowed"),
    [
        (10, 24_000, None, None, 256),
        (1500, 24_000, None, None, 1500),
        (1500, 4000, None, None, 1000),
        (10, 400, None, None, 100),
        (1500, 24_000, 300, None, 75),
        (1500, 400, 24_000, None, 100),
        (1500, 24_000, 8000, None, 1500),
        (1500, 24_000, 300, 280, 280),
        (1500, 24_000, 300, 2000, 300),
        (1500, None, None, None, 256),
        (1500, 24_000, None, 64, 64),
        (10, 4000, None, 2000, 2000),
    ],
)
def test_how_many_mib_are_allowed(monkeypatch, layer, free, container, given, allowed):
    machine_with(monkeypatch, free and free * MIB, container and container * MIB)
    budget = Budget(given and given * MIB)
    budget.allow_up_to(layer * MIB, "a layer")
    assert (budget.allowed, budget.spare(0)) == (allowed * MIB, (allowed - 40) * MIB)


def test_a_job_that_needs_more_gets_it_if_the_machine_has_it(monkeypatch):
    machine_with(monkeypatch, GIB)
    budget = Budget(None)
    budget.require(400 * MIB, "a tokenizer")
    assert 700 * MIB < budget.spare(700 * MIB) < budget.allowed < GIB
    with pytest.raises(streamconv.UsageError, match="the 1024MiB that this machine has free is too small"):
        budget.spare(GIB)


@pytest.mark.parametrize(("container", "allowed"), [(256, 65), (100, 65), (64, 64)])
def test_a_job_that_needs_over_a_quarter_gets_its_need_and_a_little_more(monkeypatch, container, allowed):
    machine_with(monkeypatch, 24 * GIB, container * MIB)
    budget = Budget(None)
    assert (budget.spare(12 * MIB), budget.allowed) == ((allowed - 40) * MIB, allowed * MIB)


def test_each_commands_json_says_what_it_was_allowed(cli, tmp_path, out, monkeypatch):
    machine_with(monkeypatch, 800 * MIB)
    for command in (
        ["convert", DATA / "sample", out],
        ["verify", DATA / "sample", out],
        ["to-easylm", out, tmp_path / "back"],
        ["score", out, "--ids", "1,2"],
    ):
        assert json.loads(cli(*command, "--json").out)["memory_allowed"] == 200 * MIB
        assert json.loads(cli(*command, "--json", "--max-memory=80m").out)["memory_allowed"] == 80 * MIB


@pytest.mark.parametrize(("free", "allowed"), [(24 * GIB, 480), (800 * MIB, 200)])
def test_transfers_get_memory_beside_the_layer(monkeypatch, out, free, allowed):
    machine_with(monkeypatch, free)
    with faulty_server({path.name: path.read_bytes() for path in (DATA / "sample").iterdir()}) as server:
        result = streamconv.convert(f"{server.url}/streaming_params", out)
    assert result.memory_allowed // MIB == allowed


def test_a_command_is_allowed_a_layer_and_an_executors_task_is_not(tmp_path, out, monkeypatch):
    machine_with(monkeypatch, 24 * GIB)
    source, planned = hollow_checkpoint(tmp_path / "model", "13b", vocab=32_000, layers=1), []

    def stop_at_the_schedule(schedule, *_):
        planned.append(schedule.room.file)
        raise KeyboardInterrupt

    monkeypatch.setattr("streamconv.output.writing.write_shards", stop_at_the_schedule)
    monkeypatch.setattr(tasks, "write_shards", stop_at_the_schedule)
    for executor in None, ThreadPoolExecutor(1):
        with pytest.raises(KeyboardInterrupt):
            streamconv.convert(source, out, settings=SETTINGS, executor=executor)
    executor.shutdown()
    assert planned[0] == 0 < planned[-1]


def run_of(folder, steps, sizes):
    folder.mkdir()
    save_metadata(folder, **SETTINGS)
    for step in range(1, steps + 1):
        Checkpoint(sizes, row_step=2**40).write(folder / f"streaming_params_{step}")
    return folder


def test_every_step_converts_with_a_tokenizer_in_64_mib(tmp_path, out):
    run = run_of(tmp_path / "run", 4, Sizes(32_000, 256, 512, 1, 256, 256))
    fill(tmp_path, {"spm": model_of(many_pieces(32_000))})
    for command in ("convert", "convert", "verify"):
        flags = ["--step=all", "--tokenizer", tmp_path / "spm", "--max-memory=64m"]
        peak, refusal = peak_and_refusal(command, run, out, *flags)
        assert (refusal, peak <= 64) == ("", True), (command, peak)


def test_every_steps_files_on_a_tmpfs_count_from_the_start(cli, tmp_path, out, monkeypatch):
    monkeypatch.setattr(system, "is_tmpfs", lambda _: True)
    run = run_of(tmp_path / "run", 5, Sizes(10_000, 512, 8, 1, 512, 512))  # Each step has 21 MiB.
    assert cli("convert", run, tmp_path / "one", "--step=1", "--max-memory=100m").code == 0
    outcome = cli("convert", run, out, "--step=all", "--max-memory=100m")
    outcome.refused("5 of 5 steps failed", "Files on a tmpfs are memory too", code=2)
    least = int(re.search(r"least that works is (\d+)MiB", outcome.err)[1])
    assert least > 40 + 5 * 21
    assert len(streamconv.convert(run, out, step="all", max_memory=least * MIB).steps) == 5


def test_what_the_calling_program_allocates_meanwhile_is_not_charged(tmp_path, out, monkeypatch):
    run, held = run_of(tmp_path / "run", 2, Sizes(100, 16, 8, 1, 16, 16)), []

    def allocate(*_):
        held.append(np.ones(80 * MIB, np.uint8))

    def is_tmpfs(_):
        """Asked just before the buffers are planned."""
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()

    monkeypatch.setattr(system, "is_tmpfs", is_tmpfs)
    assert len(streamconv.convert(run, out, step="all", max_memory="64m", on_start=allocate).steps) == 2


def test_the_least_budget_that_converts_also_repeats_and_verifies(tmp_path, out):
    sizes = Sizes(vocab=32_000, hidden=128, ffn=512, layers=4, query_width=128, kv_width=128)
    diff, base = (Checkpoint(sizes, stack_axis=1).write(tmp_path / name) for name in ("diff", "base"))
    operands = [diff, out, *FLAGS, "--base", base, "--no-diff-check"]
    _, refusal = peak_and_refusal("convert", *operands, "--max-memory=20m")
    least = int(re.search(r"least that works is (\d+)MiB", refusal)[1]) - 3  # It names 3 MiB to spare.
    while peak_and_refusal("convert", *operands, f"--max-memory={least}m")[1]:
        least += 1
    assert least <= 64
    os.utime(diff)  # So that the repeat has to compare.
    for command in ("convert", "verify"):
        peak, refusal = peak_and_refusal(command, *operands, f"--max-memory={least}m")
        assert (refusal, peak <= least) == ("", True), command
