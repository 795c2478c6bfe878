"""Every command at 65b's widths against a direct disk copy, in alternating rounds.

Converting also takes turns with version 0.2.0, which is taken from this clone's history, to compare their
CPU time. Exits 1 if a target is missed.
"""

from __future__ import annotations

import compileall
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import STREAMCONV, Run, row
from benchmarks.synthetic import SETTINGS, Checkpoint, preset_sizes
from tests.support.spm import many_pieces, model_of

COPY = "direct copy"
MOST_CALLS_PER_GB = 25_000
MOST_PASSES = 2.01  # Each byte twice each way, and the headers.

OLD_VERSION, OLD_COMMIT = "0.2.0", "817abd4"
BESIDE_OLD_VERSION = ("convert", "convert, 64MiB", "convert, 64MiB, tokenizer")
# As ratios to the old version. Both fill the same budget, so memory and traffic differ a little by chance.
MOST_CPU, MOST_MEMORY, MOST_TRAFFIC = 0.8, 1.02, 1.01


class Case(NamedTuple):
    command: str
    flags: tuple[str, ...]
    most_ratio: float | None
    most_mib: int = 256


CASES = {
    "convert": Case("convert", (), 1.0),
    "convert to fp16": Case("convert", ("--dtype=fp16",), 1.15),
    "verify": Case("verify", (), 1.0),
    "convert, 256MiB": Case("convert", ("--max-memory=256MiB",), 1.5),
    "convert, 64MiB": Case("convert", ("--max-memory=64MiB",), 2.0, 64),
    "convert, 64MiB, tokenizer": Case(
        "convert", ("--max-memory=64MiB", "--allow-small-tokenizer", "--tokenizer"), 2.0, 64
    ),
    "verify, 64MiB": Case("verify", ("--max-memory=64MiB",), 2.0, 64),
    "to-easylm, 256MiB": Case("to-easylm", ("--max-memory=256MiB",), 1.25),
    "to-easylm, 64MiB": Case("to-easylm", ("--max-memory=64MiB",), None, 64),
}


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    checkpoint, runs = Checkpoint(preset_sizes("65b", args.layers)), defaultdict(list)
    with measure.scratch(args.folder) as folder, measure.scratch(args.folder) as code:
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
        old_program = _old_program(code)
        for name in args.cases:
            command, flags = CASES[name][:2]
            tokenizer = [folder / "tokenizer.model"] * ("--tokenizer" in flags)
            words = [command, *operands[command], "--quiet", *flags, *tokenizer]
            commands[name] = [*STREAMCONV, *words]
            if name in BESIDE_OLD_VERSION:
                commands[_in_old_version(name)] = [*old_program, *words]
        order = list(commands)
        for _ in range(args.rounds):
            for name in order:
                measure.remove(output.parent)
                output.parent.mkdir()
                measure.make_cold(folder, pause=1)
                runs[name].append(measure.measure(commands[name], folder))
            order = [*order[1:], order[0]]
    missed = _report(checkpoint.size, runs) + _report_beside_old_version(runs)
    print("Targets missed: " + ("; ".join(missed) or "none"))
    return bool(missed)


def _in_old_version(case: str) -> str:
    return f"{case}, in {OLD_VERSION}"


def _old_program(folder: Path) -> list[str]:
    clone = Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "-C", clone, "archive", OLD_COMMIT, "streamconv"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)
    # Not PYTHONPATH: the clone is the working folder, and would come first.
    start = f"import sys; sys.path.insert(0, {str(folder)!r}); import streamconv.__main__"
    return [sys.executable, "-c", start]


def _report_beside_old_version(runs: dict[str, list[Run]]) -> list[str]:
    print(f"\nAs ratios to {OLD_VERSION}")
    row("Case", f"CPU time (target {MOST_CPU})", "Memory in all", "Bytes read and written")
    missed = []
    for name in (name for name in BESIDE_OLD_VERSION if name in runs):
        pairs = list(zip(runs[name], runs[_in_old_version(name)], strict=True))
        ratios = {
            "CPU time": (median(new.cpu_seconds / old.cpu_seconds for new, old in pairs), MOST_CPU),
            "memory": (median(new.peak_bytes / old.peak_bytes for new, old in pairs), MOST_MEMORY),
            "bytes": (median(new.traffic / old.traffic for new, old in pairs), MOST_TRAFFIC),
        }
        row(name, *(f"{ratio:.2f}" for ratio, _ in ratios.values()))
        missed += [
            f"{name} ({what} against {OLD_VERSION})" for what, (ratio, most) in ratios.items() if ratio > most
        ]
    return missed


def _report(size: int, runs: dict[str, list[Run]]) -> list[str]:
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
            "memory": peak > case.most_mib,
            "calls": calls > MOST_CALLS_PER_GB,
            "bytes": max(passes) > MOST_PASSES,
        }
        if name in CASES:
            missed += [f"{name} ({what})" for what, is_missed in faults.items() if is_missed]
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
