"""Lanes so small that a test's tensors are cut as a real model's are."""

from streamconv.basics.arrays import ALIGNMENT, round_up
from streamconv.engine import compare, schedule
from streamconv.engine.lanes import Lanes


def shrink_buffers(rng, monkeypatch):
    """Every other size follows from the lanes, which here get the least that they need or a little more."""

    def small_lanes(budget, needs, files):
        return Lanes(
            count=rng.randint(1, 3),
            strip_bytes=round_up(needs.strip) + ALIGNMENT * rng.choice([0, 1, 50]),
            block_bytes=needs.block * rng.choice([1, 2, 9, 40]),
            tile_bytes=needs.tile // rng.choice([1, 16, 64]),
            spare_bytes=ALIGNMENT * rng.choice([0, 7, 250]),
        )

    for module in (schedule, compare):
        monkeypatch.setattr(module, "size_lanes", small_lanes)
