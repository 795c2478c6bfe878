"""`streamconv score` against transformers in float32. Exits 1 if the target is missed.

Both are whole processes that start from a cold cache and read the same bf16 folder. Their losses must agree.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import streamconv
from benchmarks import measure
from benchmarks.measure import STREAMCONV, row
from benchmarks.synthetic import Checkpoint, preset_sizes, shrunk

LARGEST_GAP = 1e-4  # Between the two losses.
_TRANSFORMERS = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = torch.tensor([[int(id) for id in sys.argv[2:]]])
with torch.inference_mode():
    print(json.dumps({"loss": model(ids, labels=ids, use_cache=False).loss.item()}))
"""


class Case(NamedTuple):
    preset: str
    layers: int | None
    tokens: int
    least_speed_up: float = 0


CASES = {
    "The 1b preset, 512 tokens": Case("1b", None, 512, least_speed_up=2),
    "4 layers at 7b's widths, 512 tokens": Case("7b", 4, 512),
    "4 layers at 1b's widths, 4,096 tokens": Case("1b", 4, 4096),
}


def _run(command: list[object], folder: Path) -> tuple[measure.Run, float]:
    """Its time and memory, and the loss that it printed."""
    printed = folder / "printed.json"
    measure.make_cold(folder)
    run = measure.measure(["sh", "-c", 'exec "$@" > "$0"', printed, *command], quiet=True)
    return run, json.loads(printed.read_text())["loss"]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="run the cases with this in their name")
    parser.add_argument("--max-memory", help="for streamconv")
    args, missed = parser.parse_args(), []
    budget = [f"--max-memory={args.max_memory}"] if args.max_memory else []
    row("Case", "streamconv", "transformers", "Speed-up", "Our CPU time", "Losses")
    for name in (name for name in CASES if args.only in name):
        case, runs = CASES[name], ([], [])
        sizes = shrunk(preset_sizes(case.preset, 1 if args.tiny else case.layers), args.tiny)
        ids = np.random.default_rng(0).integers(sizes.vocab, size=case.tokens // (8 if args.tiny else 1))
        with measure.scratch(args.folder) as folder:
            source, model = Checkpoint(sizes).write(folder / "checkpoint"), folder / "model"
            settings = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 10_000}
            streamconv.convert(source, model, settings=settings | {"max_position_embeddings": case.tokens})
            measure.remove(source)
            ours = [*STREAMCONV, "score", model, "--json", *budget, "--ids", *ids]
            theirs = [sys.executable, "-c", _TRANSFORMERS, model, *ids]
            for _ in range(args.rounds):
                (our_run, our_loss), (their_run, their_loss) = _run(ours, folder), _run(theirs, folder)
                if not abs(our_loss - their_loss) <= LARGEST_GAP:
                    raise SystemExit(f"{name}: our loss is {our_loss}, and transformers' is {their_loss}")
                runs[0].append(our_run)
                runs[1].append(their_run)
        speed_up = measure.median_ratio(runs[1], runs[0])
        shown = (f"{measure.seconds_summary(own)}, {measure.peak_mib(own):,.0f} MiB" for own in runs)
        losses = f"{our_loss:.5f}, {their_loss:.5f}"
        row(name, *shown, f"{speed_up:.2f} times", f"{our_run.cpu_seconds:.1f} s", losses)
        missed += [name] * (speed_up < case.least_speed_up)
    return measure.exit_code(missed)


if __name__ == "__main__":
    raise SystemExit(main())
