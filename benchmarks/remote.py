"""Memory through each back end on loopback. Needs scripts/install-test-tools.

Each job runs at 256MiB, and then at the least budget that the command itself names.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from s3fs import S3FileSystem

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import SETTINGS, Checkpoint, preset_sizes
from tests.support import servers
from tests.support.hub import TOKEN, mock_hub


def _start_s3(stack: ExitStack, folder: Path) -> None:
    os.environ.update(servers.s3_environment(stack.enter_context(servers.seaweedfs(folder))))

    def is_ready() -> bool:
        with suppress(OSError):
            S3FileSystem().makedirs("bucket", exist_ok=True)
            return bool(S3FileSystem().pipe_file("bucket/probe", bytes(100_000)))
        return False

    servers.wait_until(is_ready)


def _jobs(backend: str, stack: ExitStack, source: Path, theirs: Path) -> Iterator[tuple[str, list[object]]]:
    """The servers keep their files in `theirs`, whose cache is not ours."""
    local = source.parent / "output"
    if backend == "http":
        os.link(source, theirs / "model")
        url = stack.enter_context(servers.nginx(theirs, theirs))
        yield "convert from a web server", ["convert", f"{url}/model", local, *SETTINGS, "--overwrite"]
        return
    if backend == "s3":
        _start_s3(stack, theirs)
    elif backend == "gs":
        os.environ.update(servers.gcs_environment(stack.enter_context(servers.gcs_emulator(theirs))))
    else:
        os.environ.update(HF_ENDPOINT=stack.enter_context(mock_hub()).url, HF_TOKEN=TOKEN)
    url = "hf://org/model" if backend == "hf" else f"{backend}://bucket/model"
    yield f"convert to {backend}://", ["convert", source, url, *SETTINGS, "--overwrite"]
    yield f"verify against {backend}://", ["verify", source, url]
    back = local if backend == "hf" else f"{url}.easylm"
    yield (
        f"to-easylm from {backend}://" + " and to it" * (back != local),
        ["to-easylm", url, back, "--overwrite"],
    )


def _least_budget(command: list[object]) -> int:
    budget = 40
    while True:
        words = list(map(str, [*command, f"--max-memory={budget}MiB"]))
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            named = re.search(r"(?:least|works is) (\d+)MiB", process.stderr.readline())
            process.terminate()
        if not named:
            return budget
        budget = int(named[1])


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--backends", nargs="+", default=["http", "s3", "gs", "hf"])
    parser.add_argument("--layers", type=int, default=3, help="enough to show memory that creeps up")
    args, is_missed = parser.parse_args(), False
    row("Job", "In all at 256MiB", "Least budget", "In all at that")
    for backend in args.backends:
        with (
            measure.scratch(args.folder) as ours,
            measure.scratch(args.folder) as theirs,
            ExitStack() as stack,
        ):
            # The stand-ins for buckets are slow, so they get a narrower model.
            sizes = replace(preset_sizes("7b" if backend in ("s3", "gs") else "65b", args.layers), vocab=2048)
            source = Checkpoint(sizes).write(ours / "streaming_params")
            for name, words in _jobs(backend, stack, source, theirs):
                if backend == "http":
                    source.unlink()
                command, peaks = [*STREAMCONV, *words], {}
                for budget in (256, _least_budget(command)):
                    measure.make_cold(ours, pause=0)
                    peaks[budget] = (
                        measure.measure([*command, "--quiet", f"--max-memory={budget}MiB"], ours).peak_bytes
                        / MIB
                    )
                row(name, f"{peaks[256]:.0f} MiB", f"{budget} MiB", f"{peaks[budget]:.0f} MiB")
                is_missed |= any(peak > budget for budget, peak in peaks.items())
    return is_missed


if __name__ == "__main__":
    raise SystemExit(main())
