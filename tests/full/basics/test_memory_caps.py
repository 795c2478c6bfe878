"""The slower half of tests/basics/test_memory.py: large tokenizers, many layers, and no direct I/O."""

# ruff: noqa: F811
import re

import pytest

from tests.basics.test_memory import keep_to_64_mib, on_a_disk, peak_and_refusal, pytestmark  # noqa: F401
from tests.support import fill
from tests.support.checkpoints import FLAGS, random_params, save
from tests.support.spm import many_pieces, model_of


def test_64_mib_are_enough_without_direct_io(tmp_path, out, on_a_disk):
    keep_to_64_mib(tmp_path, out, direct=False)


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
