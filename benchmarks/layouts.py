"""Other layouts and families at real widths, each checked with `verify`. Exits 1 if a target is missed.

`--only Meta` runs just the cases for Meta's layout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import SETTINGS, Checkpoint, preset_sizes, write_in_metas_layout
from streamconv.families.gemma import Gemma
from tests.support.spm import many_pieces, model_of

ONE_LAYER, TWO_LAYERS, FOUR_LAYERS = (preset_sizes("65b", layers) for layers in (1, 2, 4))
DEFAULT_MIB = 256


class Case(NamedTuple):
    # Makes the input in a folder, and returns the source and its flags.
    write: Callable[[Path], list[object]]
    against: str | None = None
    most_ratio: float | None = None
    command: str = "convert"
    most_mib: int = DEFAULT_MIB  # A case with a lower budget is about memory, and runs only once.
    checks: tuple[str, ...] = ("verify", "score")


def _alone(checkpoint: Checkpoint, name: str, *flags: str) -> Callable[[Path], list[object]]:
    return lambda folder: [checkpoint.write(folder / name), *SETTINGS, *flags]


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


def _meta(folder: Path) -> list[object]:
    if not (folder / "meta").exists():
        write_in_metas_layout(folder / "meta", TWO_LAYERS, 8)
    return [folder / "meta", "--set=max_position_embeddings=2048"]


def _two_layers(folder: Path) -> list[object]:
    if not (folder / "plain").exists():
        Checkpoint(TWO_LAYERS).write(folder / "plain")
    return [folder / "plain", *SETTINGS]


def _meta_cases(command: str) -> dict[str, Case]:
    plain, meta = f"`{command}` of 2 layers", f"`{command}` of 2 layers in Meta's 8 files"
    return {
        plain: Case(_two_layers, command=command, checks=()),
        meta: Case(_meta, plain, 1.5, command, checks=()),
        f"{meta}, within 64 MiB": Case(_meta, command=command, most_mib=64, checks=("verify",)),
    }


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
        "Llama-3-70B's widths": Case(
            _alone(Checkpoint(preset_sizes("llama3_70b", 1)), "llama3", "--set=rope_scaling=null")
        ),
    },
    _meta_cases("convert") | _meta_cases("to-easylm"),
]


def _run_group(group: dict[str, Case], folder: Path, rounds: int) -> tuple[dict, dict]:
    """Each case's timed runs, and the runs of its checks by their commands."""
    inputs = {name: case.write(folder) for name, case in group.items()}
    runs, checks, output = defaultdict(list), {}, folder / "outputs" / "output"
    for _ in range(rounds):
        for name, case in group.items():
            if runs[name] and case.most_mib < DEFAULT_MIB:
                continue
            measure.remove(output.parent)
            output.parent.mkdir()
            measure.make_cold(folder)
            source, *flags = inputs[name]
            budget = [f"--max-memory={case.most_mib}MiB"] if case.most_mib < DEFAULT_MIB else []
            operands = [source, output, *flags, *budget, "--quiet"]
            runs[name].append(measure.measure([*STREAMCONV, case.command, *operands], folder))
            if name not in checks:
                arguments = {
                    "verify": operands,
                    "score": [output, "--quiet", "--json", "--ids", *range(1024)],
                }
                checks[name] = {
                    check: measure.measure([*STREAMCONV, check, *arguments[check]], folder, quiet=True)
                    for check in case.checks
                }
    return runs, checks


def _shown(run: measure.Run | None) -> str:
    return f"{run.seconds:.1f} s, {run.peak_bytes / MIB:.0f} MiB" if run else ""


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the groups with this in a case's name")
    args, missed = parser.parse_args(), []
    row("Source", "Time", "Ratio", "Target", "Memory in all", "`verify`", "`score` on 1,024 tokens")
    for group in (group for group in GROUPS if any(args.only in name for name in group)):
        with measure.scratch(args.folder) as folder:
            runs, checks = _run_group(group, folder, args.rounds)
        for name, case in group.items():
            ratio = measure.median_ratio(runs[name], runs[case.against]) if case.against else None
            row(
                name,
                measure.seconds_summary(runs[name]),
                f"{ratio:.2f}" if ratio else "",
                case.most_ratio or "",
                f"{measure.peak_mib(runs[name]):.0f} MiB",
                *(_shown(checks[name].get(check)) for check in ("verify", "score")),
            )
            peak = measure.peak_mib([*runs[name], *checks[name].values()])
            if peak > case.most_mib or (ratio and ratio > case.most_ratio):
                missed.append(name)
    print("Targets missed: " + ("; ".join(missed) or "none"))
    return bool(missed)


if __name__ == "__main__":
    raise SystemExit(main())
