"""Speed and memory through each back end, beside `aws s3 cp` moving the same checkpoint.

The servers are the tests' mocks, on loopback, slowed to 20 MB/s a connection and 30 ms a request. They serve
from memory and discard what is uploaded, so that they leave the processor to the clients. Needs the AWS CLI.

A second table has the least budget that a job accepts, and its memory at that, on servers at full speed.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import SETTINGS, Checkpoint, default_mib, preset_sizes, shrunk
from tests.support import contents, servers
from tests.support.buckets import mock_gcs, mock_s3
from tests.support.faulty_server import Link, faulty_server
from tests.support.hub import Repository, hub_environment, mock_hub, sha256_of

LINK = Link(bytes_a_second=20e6, seconds_a_request=0.03)
PLACES = {"web": "the web", "s3": "S3", "gs": "GCS", "hf": "the Hub"}


class Job(NamedTuple):
    name: str
    words: list[object]
    reads: bool
    writes: bool
    target: float = 0.8  # As a share of aws's speed.


@dataclass
class Services:
    """Each holds the checkpoint and its converted folder."""

    checkpoint: dict[str, bytes]
    folder: dict[str, bytes]

    @contextmanager
    def running(self, home: Path) -> Iterator[None]:
        with ExitStack() as stack:
            self.web, self.s3, self.gcs, self.hub = map(
                stack.enter_context, (faulty_server({}), mock_s3(), mock_gcs(), mock_hub())
            )
            self.all = (self.web, self.s3, self.gcs, self.hub, self.hub.cdn)
            for data in (*self.checkpoint.values(), *self.folder.values()):
                (
                    hash(data),
                    sha256_of(data),
                )  # The servers remember these, so that no timed job waits for them.
            environment = hub_environment(self.hub, home)
            os.environ.clear()
            os.environ.update(environment | servers.s3_environment(self.s3.url))
            os.environ.update(servers.gcs_environment(self.gcs.url))
            yield

    def url(self, place: str) -> str:
        return {"web": self.web.url, "hf": "hf://org"}.get(place, f"{place}://bucket")

    def reset(self, link: Link | None) -> None:
        held = {"run": self.checkpoint, "model": self.folder}
        paths = {f"{top}/{name}": data for top, files in held.items() for name, data in files.items()}
        for server in self.all:
            server.link, server.largest_kept, server.requests, server.files = link, MIB, [], {}
        self.web.files = paths
        for bucket in (self.s3, self.gcs):
            bucket.files = {f"bucket/{path}": data for path, data in paths.items()}
        self.hub.repositories = {}
        for name, files in held.items():
            self.hub.repositories[f"org/{name}"] = Repository(private=False)
            self.hub.repositories[f"org/{name}"].commit("main", files)

    def bytes_fetched(self) -> int:
        return sum(request.end - request.start for server in self.all for request in server.requests)


def _jobs(services: Services, places: list[str], source: Path, output: Path) -> Iterator[Job]:
    for place in places:
        url, name = services.url(place), PLACES[place]
        checkpoint, folder = f"{url}/run/{source.name}", f"{url}/model/"
        yield Job(f"`convert` from {name}", ["convert", checkpoint, output, *SETTINGS], True, False)
        yield Job(f"`to-easylm` from {name}", ["to-easylm", folder, output / "model"], True, False)
        yield Job(f"`verify` against {name}", ["verify", source, folder], True, False)
        if place != "web":
            words = ["convert", source, f"{url}/new", *SETTINGS]
            yield Job(f"`convert` to {name}", words, False, True, 0.9 if place == "s3" else 0.8)
    if "s3" in places and "hf" in places:
        words = ["convert", f"{services.url('s3')}/run/{source.name}", "hf://org/new", *SETTINGS]
        yield Job("`convert` from S3 to the Hub", words, True, True, 0.7)


def _least_budget(command: list[object], prepare: Callable[[], None]) -> int:
    """Raise the budget to what each refusal names, until the command starts its work."""
    budget = 40
    while True:
        prepare()
        words = list(map(str, [*command, f"--max-memory={budget}MiB"]))
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            named = re.search(r"(?:least|works is) (\d+)MiB", process.stderr.readline())
            process.kill()
        if not named:
            return budget
        budget = int(named[1])


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--places", nargs="+", choices=PLACES, default=list(PLACES))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="leave out the second table")
    args, missed = parser.parse_args(), []
    if not shutil.which("aws"):
        raise SystemExit("the AWS CLI is needed for comparison: pip install awscli")
    sizes = shrunk(replace(preset_sizes("7b", args.layers), vocab=32_000), args.tiny)

    with measure.scratch(args.folder) as scratch:
        source, output = Checkpoint(sizes).write(scratch / "streaming_params"), scratch / "output"
        subprocess.run([*STREAMCONV, "convert", source, output, *SETTINGS, "--quiet"], check=True)
        services, size = Services({source.name: source.read_bytes()}, contents(output)), source.stat().st_size

        def prepare(link: Link | None = None) -> None:
            services.reset(link)
            measure.remove(output)
            output.mkdir()
            measure.make_cold(scratch, pause=0)

        def report(name: str, run: measure.Run, *cells: object) -> None:
            connections = size / run.seconds / LINK.bytes_a_second
            row(name, f"{run.seconds:.1f} s", f"{run.cpu_seconds:.1f} s", f"{connections:.1f}", *cells)

        with services.running(scratch):
            print(f"{size / 1e9:.2f} GB at 7b's widths\n")
            row("Job", "Time", "CPU", "Connections' worth", "Of aws's speed", "Target", "Fetched", "Memory")
            theirs = {}
            for direction, ends in {
                "down": [f"s3://bucket/run/{source.name}", output / "copy"],
                "up": [source, "s3://bucket/copy"],
            }.items():
                prepare(LINK)
                run = theirs[direction] = measure.measure(["aws", "s3", "cp", "--only-show-errors", *ends])
                report(
                    f"`aws s3 cp`, {direction}",
                    run,
                    "",
                    "",
                    "",
                    f"{run.peak_resident / MIB:.0f} MiB resident",
                )

            jobs = list(_jobs(services, args.places, source, output))
            for job in jobs:
                prepare(LINK)
                run = measure.measure([*STREAMCONV, *job.words, "--quiet"], scratch)
                speed = (
                    max(theirs["down"].seconds * job.reads, theirs["up"].seconds * job.writes) / run.seconds
                )
                fetched, peak = services.bytes_fetched() / size, run.peak_bytes / MIB
                report(job.name, run, f"{speed:.2f}", job.target, f"{fetched:.2f}", f"{peak:.0f} MiB in all")
                missed += [job.name] * (speed < job.target or peak > default_mib(sizes) or fetched > 1.02)

            if not args.quick:
                print()
                row("Job", "Least budget", "In all at that")
                for job in (job for job in jobs if job.writes or job is jobs[0]):
                    budget = _least_budget([*STREAMCONV, *job.words], prepare)
                    prepare()
                    command = [*STREAMCONV, *job.words, "--quiet", f"--max-memory={budget}MiB"]
                    peak = measure.measure(command, scratch).peak_bytes / MIB
                    row(job.name, f"{budget}MiB", f"{peak:.0f} MiB")
                    missed += [f"{job.name} (least budget)"] * (peak > budget)
    return measure.exit_code(missed)


if __name__ == "__main__":
    raise SystemExit(main())
