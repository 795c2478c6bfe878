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
from benchmarks.synthetic import (
    SETTINGS,
    Checkpoint,
    default_mib,
    preset_sizes,
    shrunk,
    write_in_metas_layout,
    write_peft_adapter,
)
from streamconv.families.gemma import Gemma
from streamconv.families.rules import Sizes
from tests.support.spm import many_pieces, model_of

SCORED_TOKENS = 128
Write = Callable[
    [Path, Sizes], list[object]
]  # Makes the input in a folder. Returns the source and its flags.


class Case(NamedTuple):
    write: Write
    sizes: Sizes
    against: str | None = None
    most_ratio: float | None = None
    command: str = "convert"
    max_memory: int | None = None  # In MiB. A case that has one is about memory, and runs only once.
    checks: tuple[str, ...] = ("verify",)
    itemsize: int = 2


def _checkpoint(name: str, *flags: str, **options: int) -> Write:
    def write(folder: Path, sizes: Sizes) -> list[object]:
        if not (folder / name).exists():
            Checkpoint(sizes, **options).write(folder / name)
        return [folder / name, *SETTINGS, *flags]

    return write


def _gemma(folder: Path, sizes: Sizes) -> list[object]:
    tokenizer = folder / "tokenizer.model"
    tokenizer.write_bytes(model_of(many_pieces(sizes.vocab)))
    source = Checkpoint(sizes, family=Gemma).write(folder / "gemma")
    settings = ["--set=model_type=gemma", "--set=head_dim=256", "--set=rms_norm_eps=1e-6"]
    return [source, *settings, "--tokenizer", tokenizer]


def _adapter(folder: Path, sizes: Sizes) -> list[object]:
    source = _checkpoint("adapter", "--set=lora_alpha=16", lora_rank=64)(folder, sizes)
    return [*source, "--base", folder / "plain"]


def _peft(folder: Path, sizes: Sizes) -> list[object]:
    measure.measure([*STREAMCONV, "convert", folder / "plain", folder / "base", *SETTINGS], quiet=True)
    return [write_peft_adapter(folder / "peft", sizes), "--base", folder / "base", "--dtype=bf16"]


def _meta(folder: Path, sizes: Sizes) -> list[object]:
    if not (folder / "meta").exists():
        write_in_metas_layout(folder / "meta", sizes, 8)
    return [folder / "meta", "--set=max_position_embeddings=2048"]


ONE_LAYER, TWO_LAYERS = preset_sizes("65b", 1), preset_sizes("65b", 2)
SCORED = ("verify", "score")


def _meta_cases(command: str) -> dict[str, Case]:
    plain, meta = f"`{command}` of 1 layer", f"`{command}` of 1 layer in Meta's 8 files"
    return {
        plain: Case(_checkpoint("plain"), ONE_LAYER, command=command, checks=()),
        meta: Case(_meta, ONE_LAYER, plain, 1.5, command, checks=()),
        f"{meta}, within 64 MiB": Case(_meta, ONE_LAYER, command=command, max_memory=64),
    }


# The cases of a group take turns. One that is alone is about memory, and runs only once.
GROUPS = [
    {
        "2 layers": Case(_checkpoint("plain"), TWO_LAYERS, checks=SCORED),
        "2 layers and a rank-64 adapter": Case(_adapter, TWO_LAYERS, "2 layers", 3.0),
        "2 layers and a rank-16 PEFT adapter, within 96 MiB": Case(_peft, TWO_LAYERS, max_memory=96),
    },
    {
        "2 layers stacked on axis 0": Case(_checkpoint("axis0", stack_axis=0), TWO_LAYERS),
        "2 layers stacked on axis 1": Case(
            _checkpoint("axis1", stack_axis=1), TWO_LAYERS, "2 layers stacked on axis 0", 1.5
        ),
    },
    {"Gemma-7B's widths, with 256,000 pieces": Case(_gemma, preset_sizes("7b", 1, Gemma), checks=SCORED)},
    {"fp32, in 2^30-byte chunks": Case(_checkpoint("fp32", itemsize=4), ONE_LAYER, itemsize=4)},
    {
        "Llama-3-70B's widths": Case(
            _checkpoint("llama3", "--set=rope_scaling=null"), preset_sizes("llama3_70b", 1), checks=SCORED
        )
    },
    _meta_cases("convert") | _meta_cases("to-easylm"),
]


def _run_group(group: dict[str, Case], folder: Path, rounds: int, tiny: bool) -> tuple[dict, dict]:
    """Each case's timed runs, and the runs of its checks by their commands."""
    inputs = {name: case.write(folder, shrunk(case.sizes, tiny)) for name, case in group.items()}
    runs, checks, output = defaultdict(list), {}, folder / "outputs" / "output"
    for _ in range(rounds):
        for name, case in group.items():
            if runs[name] and (case.max_memory or len(group) == 1):
                continue
            measure.remove(output.parent)
            output.parent.mkdir()
            measure.make_cold(folder, pause=1)
            source, *flags = inputs[name]
            budget = [f"--max-memory={case.max_memory}MiB"] if case.max_memory else []
            operands = [source, output, *flags, *budget, "--quiet"]
            runs[name].append(measure.measure([*STREAMCONV, case.command, *operands], folder))
            if name not in checks:
                arguments = {
                    "verify": operands,
                    "score": [output, "--quiet", "--json", "--ids", *range(SCORED_TOKENS)],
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
    row(
        "Source", "Time", "Ratio", "Target", "Memory in all", "`verify`", f"`score` on {SCORED_TOKENS} tokens"
    )
    for group in (group for group in GROUPS if any(args.only in name for name in group)):
        with measure.scratch(args.folder) as folder:
            runs, checks = _run_group(group, folder, args.rounds, args.tiny)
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
            if peak > (case.max_memory or default_mib(case.sizes, case.itemsize)) or (
                ratio and ratio > case.most_ratio
            ):
                missed.append(name)
    return measure.exit_code(missed)


if __name__ == "__main__":
    raise SystemExit(main())
