"""Both drop-in commands against the in-memory method, at the 1b preset."""

from __future__ import annotations

import filecmp
import hashlib
import sys
from pathlib import Path

from safetensors import safe_open

from benchmarks import measure
from benchmarks.measure import row
from benchmarks.synthetic import Checkpoint, preset_sizes

SCRIPTS = Path(__file__).parents[1] / "scripts"
BASELINE = [sys.executable, "-m", "benchmarks.in_memory_converter"]


def digests(folder: Path) -> dict[str, bytes]:
    result = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            result |= {name: hashlib.sha256(file.get_tensor(name)).digest() for name in file.keys()}  # noqa: SIM118
    return result


def compare(name: str, commands: dict[Path, list[object]], rounds: int) -> None:
    """Ours is first. Each command writes the path that is its key."""
    runs = {output: [] for output in commands}
    for _ in range(rounds):
        for output, command in commands.items():
            measure.remove(output)
            measure.make_cold(output.parent)
            runs[output].append(measure.measure(command, quiet=True))
    ours, theirs = runs.values()
    shown = (f"{measure.seconds_summary(own)}, {measure.peak_mib(own):,.0f} MiB" for own in (ours, theirs))
    row(name, *shown, f"{measure.median_ratio(theirs, ours):.1f} times")


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    row("Job", "streamconv", "flax, torch and transformers", "Speed-up")
    with measure.scratch(args.folder) as folder:
        source = Checkpoint(preset_sizes("1b")).write(folder / "streaming_params")
        ours, theirs, our_file, their_file = (folder / name for name in ("a", "b", "a.easylm", "b.easylm"))
        forward = [
            sys.executable,
            SCRIPTS / "convert_easylm_to_hf.py",
            f"--load_checkpoint={source}",
            "--model_size=1b",
        ]
        commands = {
            ours: [*forward, f"--output_dir={ours}"],
            theirs: [*BASELINE, "to-hf", source, theirs, "1b"],
        }
        compare("To Hugging Face, bf16 to fp16", commands, args.rounds)
        back = [
            sys.executable,
            SCRIPTS / "convert_hf_to_easylm.py",
            f"--hf_model={ours}",
            f"--output_file={our_file}",
        ]
        compare(
            "To EasyLM, fp16 to bf16",
            {our_file: back, their_file: [*BASELINE, "to-easylm", ours, their_file]},
            args.rounds,
        )
        if digests(ours) != digests(theirs) or not filecmp.cmp(our_file, their_file, shallow=False):
            raise SystemExit("the two tools wrote different tensors")


if __name__ == "__main__":
    main()
