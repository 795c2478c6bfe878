"""Every command at 65b's widths against a direct disk copy, in turns. Exits 1 if a target is missed."""

from __future__ import annotations

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import STREAMCONV, Run, row
from benchmarks.synthetic import SETTINGS, Checkpoint, default_mib, preset_sizes, shrunk
from tests.support.spm import many_pieces, model_of

COPY = "direct copy"
MOST_CALLS_PER_GB = 25_000
# As multiples of the model's size. By default each byte is written once, and in little memory twice.
MOST_WRITTEN, MOST_PASSES = 1.05, 2.01


class Case(NamedTuple):
    command: str
    flags: tuple[str, ...]
    most_ratio: float | None
    max_memory: int | None = None  # In MiB.


CASES = {
    "convert": Case("convert", (), 1.1),
    "to-easylm": Case("to-easylm", (), 1.1),
    "verify": Case("verify", (), 1.1),
    "convert to fp16": Case("convert", ("--dtype=fp16",), 1.25),
    "to-easylm to fp16": Case("to-easylm", ("--dtype=fp16",), 1.25),
    "convert, 64MiB, tokenizer": Case("convert", ("--allow-small-tokenizer", "--tokenizer"), 2.0, 64),
    "to-easylm, 64MiB": Case("to-easylm", (), 2.0, 64),
    "verify, 64MiB": Case("verify", (), 2.0, 64),
}


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    sizes = shrunk(preset_sizes("65b", args.layers), args.tiny)
    checkpoint, runs = Checkpoint(sizes), defaultdict(list)
    with measure.scratch(args.folder) as folder:
        source, converted, output = (
            checkpoint.write(folder / "streaming_params"),
            folder / "hf",
            folder / "out/model",
        )
        (folder / "tokenizer.model").write_bytes(model_of(many_pieces(32_000)))
        measure.measure([*STREAMCONV, "convert", source, converted, *SETTINGS, "--quiet"])
        operands = {
            "convert": [source, output, *SETTINGS],
            "verify": [source, converted],
            "to-easylm": [converted, output],
        }
        commands = {COPY: measure.direct_copy(source, output)}
        for name in args.cases:
            command, flags, _, max_memory = CASES[name]
            tokenizer = [folder / "tokenizer.model"] * ("--tokenizer" in flags)
            budget = [f"--max-memory={max_memory}MiB"] if max_memory else []
            commands[name] = [
                *STREAMCONV,
                command,
                *operands[command],
                "--quiet",
                *flags,
                *tokenizer,
                *budget,
            ]
        order = list(commands)
        for _ in range(args.rounds):
            for name in order:
                measure.remove(output.parent)
                output.parent.mkdir()
                measure.make_cold(folder, pause=1)
                runs[name].append(measure.measure(commands[name], folder))
            order = [*order[1:], order[0]]
    return measure.exit_code(_report(checkpoint.size, default_mib(sizes), runs))


def _report(size: int, mib_by_default: float, runs: dict[str, list[Run]]) -> list[str]:
    print(f"{size / 1e9:.1f} GB, {len(runs[COPY])} rounds")
    row(
        "Case",
        "Time",
        "Against the copy",
        "Target",
        "Memory in all",
        "Calls per GB",
        "Bytes read, written",
        "CPU time",
    )
    missed = []
    for name, own in runs.items():
        case = CASES.get(name, Case(COPY, (), None))
        ratio, peak = measure.median_ratio(own, runs[COPY]), measure.peak_mib(own)
        calls, passes = own[0].calls / size * 1e9, (own[0].bytes_read / size, own[0].bytes_written / size)
        row(
            name,
            measure.seconds_summary(own),
            f"{ratio:.2f}",
            case.most_ratio or "",
            f"{peak:.0f} MiB",
            f"{calls:,.0f}",
            "{:.2f}, {:.2f}".format(*passes),
            f"{median(run.cpu_seconds for run in own):.1f} s",
        )
        faults = {
            "time": ratio > (case.most_ratio or ratio),
            "memory": peak > (case.max_memory or mib_by_default),
            "calls": calls > MOST_CALLS_PER_GB,
            "bytes": max(passes) > MOST_PASSES or (not case.max_memory and passes[1] > MOST_WRITTEN),
        }
        if name in CASES:
            missed += [f"{name} ({what})" for what, is_missed in faults.items() if is_missed]
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
