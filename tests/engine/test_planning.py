"""Every budget from the least upward gives a plan that fits it. Planning reads nothing, so sizes are real."""

import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from streamconv.basics import system
from streamconv.basics.arrays import ALIGNMENT, round_up
from streamconv.basics.dtypes import DType
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import GIB, MIB
from streamconv.engine import compare
from streamconv.engine.plan import Shard, Tensor
from streamconv.engine.schedule import band_itemsizes, make_schedule
from streamconv.formats.layout import Entry, Slot, lay_out
from streamconv.formats.views import Extent, View, Weight
from streamconv.weights.lora import LowRank
from tests.support import COMMAND
from tests.support.checkpoints import (
    FLAGS,
    assert_same_tensors,
    load_tensors,
    naive_conversion,
    random_params,
    save,
    stacked,
)

# Hidden size, feed-forward size, vocabulary and head size.
REAL_WIDTHS = {
    "OpenLLaMA 3B": (3200, 8640, 32_000, 100),
    "LLaMA 65B": (8192, 22_016, 32_000, 128),
    "Llama 3 8B": (4096, 14_336, 128_256, 128),
    "Llama 3 70B": (8192, 28_672, 128_256, 128),
    "Llama 3 405B": (16_384, 53_248, 128_256, 128),
    "Gemma 7B": (3072, 24_576, 256_000, 256),
    "GPT-J": (4096, 16_384, 50_400, 256),
}


class Above:
    """A budget that is `extra` bytes above the least that is asked of it."""

    is_capped = True

    def __init__(self, extra):
        self.extra = extra

    def spare(self, least):
        self.allowed = least + self.extra
        return self.allowed

    def charge_files(self, folder, size):
        pass


def model(widths, source, target, base=None, to_easylm=False, stacked_layers=1, read_memory=0):
    """The shards of a head and some layers. `base` is a diff's base: its dtype, and if it is EasyLM's."""
    hidden, ffn, vocab, head = widths
    file = SimpleNamespace(name="file", location="file", read_memory=read_memory)

    def weight(shape, dtype, is_easylm, head, layer, layers):
        rows, columns = shape[::-1] if is_easylm else shape
        extents = (Extent(0, layers * rows * columns * dtype.itemsize),)
        view = View(file, dtype, extents, rows, columns, layers * columns, layer * columns)
        return Weight("weight", view, is_easylm, head if is_easylm else None)

    def shard(name, shapes, layer=0, layers=1):
        tensors = []
        for number, (shape, head) in enumerate(shapes):
            terms = [weight(shape, source, not to_easylm, head, layer, layers)]
            terms += [weight(shape, *base, head, 0, 1)] if base else []
            entry = Entry(str(number), target, shape[::-1] if to_easylm else shape)
            tensors.append(Tensor(entry, tuple(terms), None, to_easylm, head if to_easylm else None))
        return Shard(name, lay_out(Slot(t.entry.name, t.entry.size) for t in tensors), tuple(tensors))

    in_a_layer = [((hidden, hidden), head), ((ffn, hidden), None), ((hidden, ffn), None)]
    layers = [shard(f"layer {layer}", in_a_layer, layer, stacked_layers) for layer in range(stacked_layers)]
    return [shard("head", [((vocab, hidden), None)]), *layers]


def assert_spill_fits(spill, lanes):
    view, bands = spill.view, spill.view.columns // spill.width * -(-spill.width // spill.band)
    piece = spill.rows_at_once * spill.band * view.dtype.itemsize
    assert 0 < bands * round_up(piece) <= lanes.block_bytes
    assert piece % ALIGNMENT == 0 or spill.rows_at_once == view.rows
    assert view.least_buffer <= lanes.strip_bytes


def assert_lanes_fit(lanes, budget):
    each = lanes.strip_bytes + lanes.block_bytes + lanes.tile_bytes
    assert 0 < lanes.count * each + lanes.spare_bytes <= budget.allowed


def assert_plans_fit(shards, extra):
    budget = Above(extra)
    schedule = make_schedule(shards, budget, 0, 48)
    assert_lanes_fit(schedule.lanes, budget)
    assert sum(len(job.members) for job in schedule.jobs) == sum(len(shard.tensors) for shard in shards)
    for job in schedule.jobs:
        tensor = job.members[0][1]
        values = min(job.band, tensor.shape[0]) * tensor.shape[1]
        assert (
            0 < sum(round_up(values * size) for size in band_itemsizes(tensor)) <= schedule.lanes.block_bytes
        )
        if not tensor.transposed:
            assert job.band % max(term.interleaved_head or 1 for term in tensor.terms) == 0
        assert job.room.memory <= schedule.room.memory <= schedule.lanes.spare_bytes
        assert job.room.file <= schedule.room.file
        for spill in job.spills:
            assert_spill_fits(spill, schedule.lanes)

    file = shards[0].tensors[0].terms[0].view.file
    pairs = [compare.Pair(t, shard.stored(t, file, 0)) for shard in shards[:2] for t in shard.tensors]
    allowed_to_convert = budget.allowed
    lanes = compare.plan_lanes(pairs, budget)
    assert budget.allowed <= allowed_to_convert
    assert_lanes_fit(lanes, budget)
    for tensor in (tensor for tensor, _ in pairs if len(tensor.terms) > 1):
        (diff, base), (band, spill) = tensor.terms, compare.plan_base(tensor, lanes)
        assert (
            0 < min(band, diff.view.rows) * diff.view.columns * base.view.dtype.itemsize <= lanes.block_bytes
        )
        if spill:
            assert_spill_fits(spill, lanes)


@pytest.mark.parametrize("name", ["Llama 3 8B", "Llama 3 70B", "Llama 3 405B"])
def test_every_whole_number_of_mib_where_planning_used_to_fail(name):
    whole = model(REAL_WIDTHS[name], DType.F32, DType.BF16)
    diff = model(REAL_WIDTHS[name], DType.BF16, DType.BF16, base=(DType.BF16, False))
    for extra in range(48):
        assert_plans_fit(whole, extra * MIB)
        assert_plans_fit(diff, extra * MIB)


@pytest.mark.parametrize("seed", range(24))
def test_any_model_at_any_budget(seed):
    rng = random.Random(seed)
    head = 2 * rng.randint(1, 150)
    odd = head * rng.randint(1, 60), rng.randint(2, 60_000), rng.randint(2, 300_000), head
    shards = model(
        odd if seed % 2 else rng.choice(list(REAL_WIDTHS.values())),
        rng.choice(list(DType)),
        rng.choice(list(DType)),
        base=rng.choice([None, (rng.choice(list(DType)), rng.random() < 0.5)]),
        to_easylm=rng.random() < 0.3,
        stacked_layers=rng.choice([1, 1, 5]),
        read_memory=rng.choice([0, 16 * MIB]),
    )
    for extra in [0, 1, ALIGNMENT, *(int(2 ** rng.uniform(16, 32)) for _ in range(12))]:
        assert_plans_fit(shards, extra)


@pytest.mark.parametrize("name", REAL_WIDTHS)
@pytest.mark.parametrize("base", [None, (DType.BF16, True), (DType.BF16, False)])
def test_the_temporary_file_is_about_twice_the_largest_tensor_at_most(name, base):
    shards = model(REAL_WIDTHS[name], DType.BF16, DType.BF16, base)
    largest = max(tensor.entry.size for shard in shards for tensor in shard.tensors)
    for budget in Above(0), Above(24 * MIB), Budget(None):
        assert 0 < make_schedule(shards, budget, 0, 48).room.file <= 2.1 * largest


@pytest.fixture
def machine(monkeypatch):
    """As the command line finds one with 24 GiB free, once it has read a large model's headers."""
    monkeypatch.setattr(system, "process_memory", lambda: system.ProcessMemory(*[42 * MIB] * 3))
    monkeypatch.setattr(system, "process_is_ours", True)
    monkeypatch.setattr(system, "available_memory", lambda: 24 * GIB)
    monkeypatch.setattr(system, "container_room", lambda: None)


def pairs_of(shards):
    return [
        compare.Pair(t, shard.stored(t, t.terms[0].view.file, 0)) for shard in shards for t in shard.tensors
    ]


@pytest.mark.parametrize("base", [None, (DType.BF16, False)])
@pytest.mark.parametrize("to_easylm", [False, True])
def test_in_one_layer_of_65b_no_byte_goes_through_a_temporary_file(machine, to_easylm, base):
    shards, budget = model(REAL_WIDTHS["LLaMA 65B"], DType.BF16, DType.BF16, base, to_easylm), Budget(None)
    budget.allow_up_to(2 * 8192 * (4 * 8192 + 3 * 22_016), "a layer")
    room = make_schedule(shards, budget, 0, 48).room
    assert room.file == 0
    assert room.memory <= 2.1 * 2 * 8192 * 22_016 * (2 if base and to_easylm else 1)
    if base and not to_easylm:
        _, spill = compare.plan_base(shards[0].tensors[0], compare.plan_lanes(pairs_of(shards), budget))
        assert spill.end.file == 0


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32])
@pytest.mark.parametrize("base_is_easylm", [False, True])
@pytest.mark.parametrize("to_easylm", [False, True])
def test_rank_16_products_at_65bs_widths_fit_96_mib(machine, to_easylm, base_is_easylm, dtype):
    file = SimpleNamespace(name="file", location="file", read_memory=0)

    def weight(rows, columns, dtype=DType.F32):
        extents = (Extent(0, rows * columns * dtype.itemsize),)
        return Weight("weight", View(file, dtype, extents, rows, columns, columns))

    shards = []
    for number, shape in enumerate([(64_256, 8192), (64_256, 8192), (22_016, 8192), (8192, 22_016)]):
        base = weight(*shape[:: -1 if base_is_easylm else 1], DType.BF16)
        entry = Entry("merged", dtype, shape[:: -1 if to_easylm else 1])
        product = LowRank(weight(shape[0], 16), weight(16, shape[1]), 2.0)
        tensor = Tensor(entry, (replace(base, transposed=base_is_easylm),), product, to_easylm)
        shards.append(Shard(str(number), lay_out([Slot(entry.name, entry.size)]), (tensor,)))
    assert len(make_schedule(shards, Budget(96 * MIB), 0, 48).jobs) == 4
    assert compare.plan_lanes(pairs_of(shards), Budget(96 * MIB)).count > 0


def test_layers_stacked_on_axis_1_convert_with_the_file_descriptors_of_macos(tmp_path, out):
    params = random_params(layers=110)
    command = [*COMMAND, "convert", save(tmp_path / "model", stacked(params, 1)), out, *FLAGS, "--quiet"]
    subprocess.run(["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *command], check=True)
    assert_same_tensors(load_tensors(out), naive_conversion(params, 4))


# The limit is set as the lanes are made, since Python and numpy need far more just to load.
_WITH_LITTLE_ADDRESS_SPACE = """
import resource, sys, threading
from streamconv.cli.main import main
from streamconv.basics.workers import Workers

def enter(workers):
    threading.stack_size(int(sys.argv.pop()))
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, resource.RLIM_INFINITY))
    return workers

Workers.__enter__ = enter
sys.exit(main(sys.argv[1:-1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.parametrize(("stack_bytes", "what"), [(2**26, "another thread"), (2**18, "more memory")])
def test_running_out_of_threads_or_address_space_gives_one_message(tmp_path, out, stack_bytes, what):
    command = ["convert", save(tmp_path / "model", random_params()), out, *FLAGS, "--quiet", str(stack_bytes)]
    program = [sys.executable, "-c", _WITH_LITTLE_ADDRESS_SPACE]
    finished = subprocess.run([*program, *command], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1), finished.stderr
    assert f"the system refused this command {what}. Pass a lower --max-memory" in finished.stderr
