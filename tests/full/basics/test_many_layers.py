"""The most layers that a model may have. This needs no oracle, but takes half a minute."""

from benchmarks import measure
from benchmarks.measure import MIB
from tests.basics.test_memory import peak_and_refusal
from tests.support import COMMAND
from tests.support.checkpoints import FLAGS, random_params, save


def test_2000_layers_with_few_file_descriptors(tmp_path, out):
    source = save(
        tmp_path / "model", random_params(vocab=4, hidden=4, ffn=2, layers=2000, heads=2, kv=1, head_dim=2)
    )
    flags = ["--set=head_dim=2", *FLAGS[1:]]
    peak, refusal = peak_and_refusal("convert", source, out, *flags, "--max-memory=64m")
    assert (peak <= 64, "too small" in refusal) == (True, True)
    for args in (["convert", source, out, *flags], ["verify", source, out], ["score", out, "--ids", "1,2"]):
        command = ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *COMMAND, *args, "--quiet"]
        assert measure.measure(command).peak_resident <= 256 * MIB
