"""The slower half of tests/basics/test_memory.py: large tokenizers, many layers, and no direct I/O."""

# ruff: noqa: F811
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import measure
from benchmarks.synthetic import Checkpoint
from streamconv.basics.sizes import MIB
from streamconv.families.rules import Sizes
from tests.basics.test_memory import keep_to_64_mib, on_a_disk, peak_and_refusal, pytestmark  # noqa: F401
from tests.support import fill
from tests.support.checkpoints import FLAGS, random_params, save
from tests.support.spm import many_pieces, model_of


def test_64_mib_are_enough_without_direct_io(tmp_path, out, on_a_disk):
    keep_to_64_mib(tmp_path, out, direct=False)


_IN_A_STAND_IN_CONTAINER = """
import pathlib, sys
from streamconv.basics import system
from streamconv.cli.main import main

system.CGROUPS = pathlib.Path(sys.argv.pop(1))
sys.exit(main())
"""


def test_three_default_conversions_share_256_mib_ten_times_of_ten(tmp_path, on_a_disk):
    """The files always show an empty container, which is the worst that jobs started together can see."""
    limits = dict.fromkeys(["memory.max", "memory/memory.limit_in_bytes"], str(256 * MIB))
    program = [sys.executable, "-c", _IN_A_STAND_IN_CONTAINER, fill(tmp_path / "cgroup", limits)]
    sizes = Sizes(vocab=32_000, hidden=1024, ffn=2816, layers=1, query_width=1024, kv_width=1024)
    source = Checkpoint(sizes, row_step=509).write(tmp_path / "model")
    fill(tmp_path, {"spm": model_of(many_pieces(32_000))})

    def peak_of_conversion(name):
        command = ["convert", source, tmp_path / name, *FLAGS, "--tokenizer", tmp_path / "spm", "--quiet"]
        peak = measure.measure([*program, *command], tmp_path / name).peak_bytes
        measure.remove(tmp_path / name)
        return peak

    with ThreadPoolExecutor(3) as pool:
        totals = [sum(pool.map(peak_of_conversion, "abc")) / MIB for _ in range(10)]
    assert max(totals) <= 256, totals


@pytest.mark.parametrize("cap", [64, 256])
@pytest.mark.parametrize("kind", ["nested pieces", "empty merges", "empty tokens", "gemma's size"])
def test_large_tokenizers_work_or_are_refused_within_the_cap(tmp_path, out, kind, cap):
    files = {
        "nested pieces": lambda: {"tokenizer.model": model_of(c * n for c in "abcd" for n in range(1, 500))},
        "empty merges": lambda: {
            "tokenizer.json": '{"model": {"vocab": {"a": 0}, "merges": [%s[]]}}' % ("[]," * 10**7)
        },
        "empty tokens": lambda: {
            "tokenizer.json": '{"added_tokens": [%s[]], "model": {"vocab": {"a": 0}}}' % ("[]," * 10**7)
        },
        "gemma's size": lambda: {"tokenizer.model": model_of(many_pieces(256_000))},
    }
    source = save(tmp_path / "model", random_params(vocab=256_000, hidden=4, layers=1))
    flags = [*FLAGS, "--tokenizer", fill(tmp_path / "tokenizer", files[kind]()), f"--max-memory={cap}m"]
    peak, refusal = peak_and_refusal("convert", source, out, *flags)
    assert peak <= cap
    assert bool(refusal) != ((kind, cap) == ("gemma's size", 256)), refusal


def test_1260_layers_are_refused_once_or_twice_where_an_index_must_be_read(tmp_path, out):
    sizes = {"vocab": 4, "hidden": 4, "ffn": 2, "layers": 1260, "heads": 2, "kv": 1, "head_dim": 2}
    source = save(tmp_path / "model", random_params(**sizes))
    for refusals, *args in (
        (1, "convert", source, out, "--set=head_dim=2", *FLAGS[1:]),
        (2, "verify", source, out),
        (2, "to-easylm", out, tmp_path / "back"),
    ):
        cap = 42
        for _ in range(refusals + 1):
            peak, refusal = peak_and_refusal(*args, f"--max-memory={cap}m")
            if not refusal:
                break
            cap = int(re.findall(r"(\d+)MiB", refusal)[-1])
        assert (refusal, peak <= cap) == ("", True), args[0]
