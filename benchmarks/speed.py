"""Conversion at 65b's widths against cp plus sync, in alternating runs. Exits 1 if a target is missed."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import STREAMCONV, Run, row
from benchmarks.synthetic import Checkpoint, preset_sizes


class Case(NamedTuple):
    flags: tuple[str, ...]
    most_ratio: float | None
    most_mib: int = 256
    itemsize: int = 2


CASES = {
    "bf16 kept": Case((), 1.15),
    "bf16 to fp16": Case(("--dtype=fp16",), 1.3),
    "96MiB": Case(("--max-memory=96MiB",), 2.0, 96),
    "fp32 to bf16": Case(("--dtype=bf16",), None, itemsize=4),
}


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cores", type=int, help="use only this many")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tmpfs", action="store_true", help="from memory to memory, where no target applies")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])

    missed = []
    for itemsize in sorted({CASES[name].itemsize for name in args.cases}):
        cases = {name: CASES[name] for name in args.cases if CASES[name].itemsize == itemsize}
        checkpoint = Checkpoint(preset_sizes("65b", args.layers), itemsize)
        runs = _run_rounds(checkpoint, cases, args)
        missed += _report(checkpoint.size, cases, runs)
    if args.tmpfs:
        return 0
    print("Targets missed: " + (", ".join(missed) or "none"))
    return bool(missed)


def _run_rounds(checkpoint: Checkpoint, cases: dict[str, Case], args: Namespace) -> dict[str, list[Run]]:
    runs = defaultdict(list)
    with measure.scratch("/dev/shm" if args.tmpfs else args.folder) as folder:
        source, output = checkpoint.write(folder / "streaming_params"), folder / "output"
        copies = {"cp": ["cp", "--reflink=never", source, output]}
        if not args.tmpfs:  # The disk's own speed, with none of the page cache's cost.
            direct = ["bs=64M", "iflag=direct", "oflag=direct", "status=none"]
            copies["direct dd"] = ["dd", f"if={source}", f"of={output}", *direct]

        def timed(name: str, command: list[object]) -> None:
            if not args.tmpfs:
                measure.make_cold(folder)
            runs[name].append(measure.measure(command))

        order = [*copies, *cases]
        for _ in range(args.rounds):
            for name in order:
                measure.remove(output)
                if name in copies:
                    timed(name, copies[name])
                    continue
                operands = [source, output, "--set=head_dim=128", "--quiet", *cases[name].flags]
                timed(name, [*STREAMCONV, "convert", *operands])
                if not args.tmpfs:
                    timed(f"verify {name}", [*STREAMCONV, "verify", *operands])
            order = [*order[1:], order[0]]
    return runs


def _report(size: int, cases: dict[str, Case], runs: dict[str, list[Run]]) -> list[str]:
    print(f"\n{size / 1e9:.1f} GB source, {len(os.sched_getaffinity(0))} cores, {len(runs['cp'])} rounds")
    row("Case", "Time", "GB/s", "CPU time", "Ratio", "Peak RSS")
    missed = []

    def report(name: str, reference: str, most_ratio: float | None, most_mib: int) -> None:
        ratio, peak = measure.median_ratio(runs[name], runs[reference]), measure.peak_mib(runs[name])
        speed = size / 1e9 / median(run.seconds for run in runs[name])
        cpu = median(run.cpu_seconds for run in runs[name])
        against = f"{ratio:.2f} of {'cp' if reference == 'cp' else 'convert'}"
        row(
            name,
            measure.seconds_summary(runs[name]),
            f"{speed:.2f}",
            f"{cpu:.1f} s",
            against,
            f"{peak:.0f} MiB",
        )
        if peak > most_mib or ratio > (most_ratio or ratio):
            missed.append(name)

    for name in filter(runs.__contains__, ("cp", "direct dd")):
        report(name, "cp", None, 256)
    for name, case in cases.items():
        report(name, "cp", case.most_ratio, case.most_mib)
        if f"verify {name}" in runs:
            report(f"verify {name}", name, 1.0, case.most_mib)
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
