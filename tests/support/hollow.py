"""Checkpoints at real sizes whose matrices are holes, so that they take no time and no disk."""

from dataclasses import replace

from benchmarks.synthetic import Checkpoint, preset_sizes
from streamconv.families.llama import Llama


def hollow_checkpoint(path, preset, family=Llama, vocab=None, layers=None, **options):
    sizes = preset_sizes(preset, layers, family)
    return Checkpoint(
        replace(sizes, vocab=vocab or sizes.vocab), row_step=2**40, family=family, **options
    ).write(path)
