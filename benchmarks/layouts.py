"""Other layouts and families at real widths, each checked with `verify`. Exits 1 if a target is missed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import SETTINGS, Checkpoint, preset_sizes
from streamconv.families.gemma import Gemma
from tests.support.spm import many_pieces, model_of

ONE_LAYER, FOUR_LAYERS = preset_sizes("65b", 1), preset_sizes("65b", 4)


class Case(NamedTuple):
    # Makes the input in a folder, and returns the source and its flags.
    write: Callable[[Path], list[object]]
    against: str | None = None
    most_ratio: float | None = None


def _alone(checkpoint: Checkpoint, name: str) -> Callable[[Path], list[object]]:
    return lambda folder: [checkpoint.write(folder / name), *SETTINGS]


def _gemma(folder: Path) -> list[object]:
    (folder / "tokenizer.model").write_bytes(model_of(many_pieces(256_000)))
    source = Checkpoint(preset_sizes("7b", 1, Gemma), family=Gemma).write(folder / "gemma")
    return [
        source,
        "--set=head_dim=256",
        "--set=rms_norm_eps=1e-6",
        "--tokenizer",
        folder / "tokenizer.model",
    ]


def _adapter(folder: Path) -> list[object]:
    source = Checkpoint(FOUR_LAYERS, lora_rank=64).write(folder / "adapter")
    return [source, *SETTINGS, "--set=lora_alpha=16", "--base", folder / "plain"]


# The cases of a group take turns.
GROUPS = [
    {
        "4 layers": Case(_alone(Checkpoint(FOUR_LAYERS), "plain")),
        "4 layers and a rank-64 adapter": Case(_adapter, "4 layers", 3.0),
    },
    {
        "4 layers stacked on axis 0": Case(_alone(Checkpoint(FOUR_LAYERS, stack_axis=0), "axis0")),
        "4 layers stacked on axis 1": Case(
            _alone(Checkpoint(FOUR_LAYERS, stack_axis=1), "axis1"), "4 layers stacked on axis 0", 1.5
        ),
    },
    {
        "Gemma-7B's widths, with 256,000 pieces": Case(_gemma),
        "fp32, in 2^30-byte chunks": Case(_alone(Checkpoint(ONE_LAYER, itemsize=4), "fp32")),
        "Llama-3-70B's widths": Case(_alone(Checkpoint(preset_sizes("llama3_70b", 1)), "llama3")),
    },
]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the groups with this in a case's name")
    args, missed = parser.parse_args(), []
    row("Source", "Time", "Ratio", "Target", "Memory in all", "`verify`", "`score` on 1,024 tokens")
    for group in (group for group in GROUPS if any(args.only in name for name in group)):
        with measure.scratch(args.folder) as folder:
            inputs = {name: case.write(folder) for name, case in group.items()}
            runs, checks, output = defaultdict(list), {}, folder / "output"
            for _ in range(args.rounds):
                for name, (source, *flags) in inputs.items():
                    measure.remove(output)
                    measure.make_cold(folder)
                    operands = [source, output, *flags, "--quiet"]
                    runs[name].append(measure.measure([*STREAMCONV, "convert", *operands], folder))
                    if name not in checks:
                        commands = (
                            ["verify", *operands],
                            ["score", output, "--quiet", "--json", "--ids", *range(1024)],
                        )
                        checks[name] = [
                            measure.measure([*STREAMCONV, *command], folder, quiet=True)
                            for command in commands
                        ]
        for name, case in group.items():
            ratio = measure.median_ratio(runs[name], runs[case.against]) if case.against else None
            shown = (f"{run.seconds:.1f} s, {run.peak_bytes / MIB:.0f} MiB" for run in checks[name])
            peak = f"{measure.peak_mib(runs[name]):.0f} MiB"
            row(
                name,
                measure.seconds_summary(runs[name]),
                f"{ratio:.2f}" if ratio else "",
                case.most_ratio or "",
                peak,
                *shown,
            )
            if measure.peak_mib(runs[name] + checks[name]) > 256 or (ratio and ratio > case.most_ratio):
                missed.append(name)
    print("Targets missed: " + ("; ".join(missed) or "none"))
    return bool(missed)


if __name__ == "__main__":
    raise SystemExit(main())
