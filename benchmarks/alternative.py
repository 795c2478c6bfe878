"""Against the usual ways, which hold the whole model, at the 1b preset. Exits 1 if a target is missed.

Times include loading and saving, and the two outputs are compared. Meta's files go through transformers' own
converter, which `scripts/install-test-tools` installs.
"""

from __future__ import annotations

import filecmp
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from benchmarks import measure
from benchmarks.measure import STREAMCONV, row
from benchmarks.synthetic import Checkpoint, preset_sizes, write_in_metas_layout, write_peft_adapter
from tests.support import ROOT, TOOLS

BASELINE = [sys.executable, "-m", "benchmarks.in_memory_converter"]
META_CONVERTER = TOOLS / "llama-converter/transformers/models/llama/convert_llama_weights_to_hf.py"
LEAST_SPEED_UP = 2
# peft rounds the product to bf16 before it adds it, so a merged value may be one step of bf16 off.
ONE_STEP = 2**-10


class Job(NamedTuple):
    ours: list[object]
    theirs: list[object]
    tolerance: float = 0


def _jobs(folder: Path, ours: Path, theirs: Path, preset: str) -> dict[str, Callable[[], Job]]:
    """Each makes the inputs that only it needs."""
    sizes, base = preset_sizes(preset), folder / "base"
    source = Checkpoint(sizes).write(folder / "streaming_params")
    measure.measure([*STREAMCONV, "convert", source, base, f"--preset={preset}"], quiet=True)

    def to_hf() -> Job:
        flags = [f"--load_checkpoint={source}", f"--model_size={preset}", f"--output_dir={ours}"]
        script = [sys.executable, ROOT / "scripts/convert_easylm_to_hf.py"]
        return Job([*script, *flags], [*BASELINE, "to-hf", source, theirs, preset])

    def to_easylm() -> Job:
        script = [sys.executable, ROOT / "scripts/convert_hf_to_easylm.py"]
        flags = [f"--hf_model={base}", f"--output_file={ours}"]
        return Job([*script, *flags], [*BASELINE, "to-easylm", base, theirs])

    def to_fp16() -> Job:
        return Job([*STREAMCONV, "convert", base, ours, "--dtype=fp16"], [*BASELINE, "to-fp16", base, theirs])

    def from_meta() -> Job:
        meta = write_in_metas_layout(folder / "meta", sizes, 2, head_dim=sizes.hidden // 16)
        paths = {"input_base_path": str(meta), "model_path": str(theirs)}
        arguments = paths | {"num_shards": 2, "llama_version": "1", "vocab_size": sizes.vocab}
        probe = [TOOLS / "transformers4/bin/python", ROOT / "tests/support/probe_meta_converter.py"]
        return Job(
            [*STREAMCONV, "convert", meta, ours, "--set=max_position_embeddings=2048"],
            [*probe, json.dumps([[str(META_CONVERTER), "write_model", arguments]])],
        )

    def merge() -> Job:
        adapter = write_peft_adapter(folder / "peft", sizes)
        return Job(
            [*STREAMCONV, "convert", adapter, ours, "--base", base, "--dtype=bf16"],
            [*BASELINE, "merge", adapter, theirs, base],
            ONE_STEP,
        )

    return {
        "A checkpoint to a folder, bf16 to fp16": to_hf,
        "A folder to a checkpoint": to_easylm,
        "A folder to a folder, bf16 to fp16": to_fp16,
        "Meta's files to a folder": from_meta,
        "Merging a rank-16 PEFT adapter": merge,
    }


def _tensor(path: Path, name: str) -> np.ndarray:
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def hold_the_same(ours: Path, theirs: Path, tolerance: float) -> bool:
    if ours.is_file():
        return filecmp.cmp(ours, theirs, shallow=False)
    own, other = (
        {name: path for path in folder.glob("*.safetensors") for name in safe_open(path, "numpy").keys()}  # noqa: SIM118
        for folder in (ours, theirs)
    )
    pairs = ((_tensor(own[name], name), _tensor(other[name], name)) for name in own)
    return own.keys() == other.keys() and all(
        one.dtype == two.dtype and np.abs(one.astype("f4") - two.astype("f4")).max() <= tolerance
        for one, two in pairs
    )


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="run the jobs with this in their name")
    args, missed = parser.parse_args(), []
    row("Job", "streamconv", "The usual way", f"Speed-up (target {LEAST_SPEED_UP})")
    with measure.scratch(args.folder) as folder:
        outputs = folder / "ours", folder / "theirs"
        jobs = _jobs(folder, *outputs, "debug" if args.tiny else "1b")
        for name in (name for name in jobs if args.only in name):
            job, runs = jobs[name](), ([], [])
            for _ in range(args.rounds):
                for command, output, own in zip((job.ours, job.theirs), outputs, runs, strict=True):
                    measure.remove(output)
                    measure.make_cold(folder)
                    own.append(measure.measure(command, quiet=True))
            if not hold_the_same(*outputs, job.tolerance):
                raise SystemExit(f"{name}: the two tools wrote different tensors")
            speed_up = measure.median_ratio(runs[1], runs[0])
            shown = (f"{measure.seconds_summary(own)}, {measure.peak_mib(own):,.0f} MiB" for own in runs)
            row(name, *shown, f"{speed_up:.1f} times")
            missed += [name] * (speed_up < LEAST_SPEED_UP)
    return measure.exit_code(missed)


if __name__ == "__main__":
    raise SystemExit(main())
