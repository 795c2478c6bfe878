"""The drop-in command against the in-memory method at the 1b preset, with a chart of their memory."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path

from safetensors import safe_open

from benchmarks import measure
from benchmarks.measure import MIB, Run, row
from benchmarks.synthetic import Checkpoint, preset_sizes

OURS, BASELINE = "streamconv", "flax + torch + transformers"
ROOT = Path(__file__).parents[1]


def digests(folder: Path) -> dict[str, bytes]:
    result = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            result |= {name: hashlib.sha256(file.get_tensor(name)).digest() for name in file.keys()}  # noqa: SIM118
    return result


def draw(runs: dict[str, list[Run]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, colour in ((BASELINE, "#b4541b"), (OURS, "#1b62b4")):
        run = sorted(runs[name], key=lambda run: run.seconds)[len(runs[name]) // 2]
        points = [(0, 0), *((seconds, size / 2**30) for seconds, size in run.timeline), (run.seconds, 0)]
        axes.plot(*zip(*points, strict=True), color=colour)
        axes.fill_between(*zip(*points, strict=True), color=colour, alpha=0.12)
        axes.plot([], color=colour, label=f"{name}: {run.seconds:.1f} s, {run.peak_bytes / MIB:,.0f} MiB")
    axes.set(xlabel="seconds", ylabel="resident memory, GiB", title="The 1b preset, bf16 to fp16")
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="PNG", help="needs matplotlib")
    args = parser.parse_args()
    runs: dict[str, list[Run]] = {OURS: [], BASELINE: []}
    with measure.scratch(args.folder) as folder:
        source = Checkpoint(preset_sizes("1b")).write(folder / "streaming_params")
        flags = [f"--load_checkpoint={source}", "--model_size=1b", f"--output_dir={folder / OURS}"]
        commands = {
            OURS: [sys.executable, ROOT / "scripts/convert_easylm_to_hf.py", *flags],
            BASELINE: [
                sys.executable,
                "-m",
                "benchmarks.in_memory_converter",
                source,
                "1b",
                folder / BASELINE,
            ],
        }
        for _ in range(args.rounds):
            for name, command in commands.items():
                measure.remove(folder / name)
                measure.make_cold(folder)
                runs[name].append(measure.measure(command))
        if digests(folder / OURS) != digests(folder / BASELINE):
            raise SystemExit("the two tools wrote different tensors")

    row("Tool", "Time", "Peak RSS")
    for name in runs:
        row(name, measure.seconds_summary(runs[name]), f"{measure.peak_mib(runs[name]):,.0f} MiB")
    speed = measure.median_ratio(runs[BASELINE], runs[OURS])
    memory = measure.peak_mib(runs[BASELINE]) / measure.peak_mib(runs[OURS])
    print(f"Same tensors, {speed:.1f} times as fast (aim: 6), in 1/{memory:.1f} of the memory (aim: 1/20)")
    if args.chart:
        draw(runs, args.chart)
    return speed < 6 or memory < 20


if __name__ == "__main__":
    raise SystemExit(main())
