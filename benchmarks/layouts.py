"""The unusual layouts at real widths. Each output is checked with `streamconv verify`."""

from __future__ import annotations

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import Checkpoint, preset_sizes

ONE_LAYER, SIX_LAYERS = preset_sizes("65b", 1), preset_sizes("65b", 6)
CASES = {
    "fp32, embedding and head in 2^30-byte chunks": lambda: Checkpoint(ONE_LAYER, itemsize=4),
    "6 layers stacked on axis 0 (2.02 GiB records)": lambda: Checkpoint(SIX_LAYERS, stack_axis=0),
    "6 layers stacked on axis 1": lambda: Checkpoint(SIX_LAYERS, stack_axis=1),
    "Llama-3-70B's vocabulary and widths": lambda: Checkpoint(preset_sizes("llama3_70b", 1)),
    "train state, no optimizer state": lambda: Checkpoint(ONE_LAYER, optimizer_moments=0),
    "train state, AdamW's two moments": lambda: Checkpoint(ONE_LAYER, optimizer_moments=2),
}


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name has this in it")
    args = parser.parse_args()
    row("Source", "Size", "Output", "Time", "Peak RSS", "Peak RSS of verify", "Peak RSS of score")
    for name in filter(lambda name: args.only in name, CASES):
        with measure.scratch(args.folder) as folder:
            source, output, runs = CASES[name]().write(folder / "checkpoint"), folder / "output", []
            operands = [source, output, "--set=head_dim=128", "--quiet"]
            for _ in range(args.rounds):
                measure.remove(output)
                measure.make_cold(folder)
                runs.append(measure.measure([*STREAMCONV, "convert", *operands]))
            verify = measure.measure([*STREAMCONV, "verify", *operands])
            score = measure.measure([*STREAMCONV, "score", output, "--ids", *range(128)])
            sizes = source.stat().st_size, sum(path.stat().st_size for path in output.iterdir())
            peaks = measure.peak_mib(runs), verify.peak_bytes / MIB, score.peak_bytes / MIB
            row(
                name,
                *(f"{size / 1e9:.1f} GB" for size in sizes),
                measure.seconds_summary(runs),
                *(f"{peak:.0f} MiB" for peak in peaks),
            )


if __name__ == "__main__":
    main()
