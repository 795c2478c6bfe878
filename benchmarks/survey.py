"""Every kind of local source through every command, once, from the command line and from Python.

A tiny model shows what starting costs. The other has widths that nothing was tuned to, and its slowest job is
the first gap to mend. Each cell has the command line's time and then Python's, as multiples of the time of
a direct copy of the checkpoint, or for the tiny model of `import numpy`. benchmarks.remote has the URLs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import safe_open

import streamconv
from benchmarks import measure
from benchmarks.measure import STREAMCONV, row
from benchmarks.synthetic import Checkpoint, write_in_metas_layout, write_peft_adapter
from streamconv.families.rules import Sizes
from tests.support.meta import torch_save

ODD = Sizes(vocab=12_014, hidden=2688, ffn=7002, layers=2, query_width=2688, kv_width=896)
TINY = Sizes(vocab=512, hidden=256, ffn=768, layers=2, query_width=256, kv_width=256)
SETTINGS = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 10_000}
COMMANDS = ("convert", "verify", "to-easylm")
Options = dict[str, object]


def _sources(folder: Path, sizes: Sizes) -> dict[str, Callable[[Path], Options]]:
    """Each writes its source at a path, and returns the options for it."""
    base = folder / "base"
    streamconv.convert(Checkpoint(sizes).write(folder / "checkpoint"), base, settings=SETTINGS)

    def checkpoint(path: Path, options: Options | None = None, **layout: int) -> Options:
        Checkpoint(sizes, **layout).write(path)
        return {"settings": SETTINGS} | (options or {})

    def plain_flax(path: Path) -> Options:
        streamconv.to_easylm(base, path, streaming=False)
        return {}

    def safetensors(path: Path) -> Options:
        streamconv.convert(base, path)
        return {}

    def pytorch(path: Path) -> Options:
        path.mkdir()
        (path / "config.json").write_bytes((base / "config.json").read_bytes())
        shards = [safe_open(shard, "numpy") for shard in sorted(base.glob("*.safetensors"))]
        tensors = ((name, shard.get_tensor(name)) for shard in shards for name in shard.keys())  # noqa: SIM118
        torch_save(path / "pytorch_model.bin", tensors)
        return {}

    def meta(path: Path) -> Options:
        write_in_metas_layout(path, sizes, 2)
        return {"settings": {"max_position_embeddings": 2048}}

    def peft(path: Path) -> Options:
        write_peft_adapter(path, sizes)
        return merged

    merged = {"base": str(base), "dtype": "bf16"}
    with_alpha = {"settings": SETTINGS | {"lora_alpha": 32}}
    return {
        "checkpoint": checkpoint,
        "checkpoint to fp16": partial(checkpoint, options={"dtype": "fp16"}),
        "fp32 to bf16": partial(checkpoint, options={"dtype": "bf16"}, itemsize=4),
        "train state": partial(checkpoint, optimizer_moments=1),
        "stacked on axis 0": partial(checkpoint, stack_axis=0),
        "stacked on axis 1": partial(checkpoint, stack_axis=1),
        "plain flax": plain_flax,
        "diff": partial(checkpoint, options={"base": str(base), "no_diff_check": True}),
        "LoRA checkpoint": partial(checkpoint, options=merged | with_alpha, lora_rank=16),
        "safetensors": safetensors,
        "PyTorch": pytorch,
        "Meta": meta,
        "PEFT": peft,
    }


def _both_ways(command: str, source: Path, output: Path, options: Options) -> list[list[object]]:
    flags = [f"--set={key}={value}" for key, value in options.get("settings", {}).items()]
    for key, value in options.items():
        if key != "settings":
            flags.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}"))
    call = f"streamconv.{command.replace('-', '_')}({str(source)!r}, {str(output)!r}, **{options!r})"
    return [
        [*STREAMCONV, command, source, output, *flags],
        [sys.executable, "-c", f"import streamconv; {call}"],
    ]


def _survey(folder: Path, sizes: Sizes, only: str, is_tiny: bool) -> None:
    sources, work = _sources(folder, sizes), folder / "work"

    def seconds(command: list[object]) -> float:
        measure.make_cold(work, pause=0)
        return measure.measure(command, quiet=True).seconds

    copy = measure.direct_copy(folder / "checkpoint", folder / "copy")
    unit = seconds([sys.executable, "-c", "import numpy"] if is_tiny else copy)
    print(f"\n{(folder / 'checkpoint').stat().st_size / 1e6:,.0f} MB, in units of {unit:.2f} s")
    row("Source", *COMMANDS)
    ratios = {}
    for name in (name for name in sources if only in name):
        measure.remove(work)
        work.mkdir()
        options = sources[name](work / "source")
        for command in COMMANDS:
            output, ratios[name, command] = work / "output", []
            for words in _both_ways(command, work / "source", output, options):
                if command != "verify":
                    measure.remove(output)
                ratios[name, command].append(seconds(words) / unit)
        row(name, *("{:.1f}, {:.1f}".format(*ratios[name, command]) for command in COMMANDS))
    print("Slowest: {}, {}".format(*max(ratios, key=lambda job: max(ratios[job]))))


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--only", default="", help="run the sources with this in their name")
    args = parser.parse_args()
    for sizes in [TINY] if args.tiny else [TINY, ODD]:
        with measure.scratch(args.folder) as folder:
            _survey(folder, sizes, args.only, sizes is TINY)


if __name__ == "__main__":
    main()
