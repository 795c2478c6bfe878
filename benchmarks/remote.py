"""Speed through S3, GCS and the Hub, beside `aws s3 cp` and `hf upload` moving the same bytes.

The servers are the tests' mocks, on loopback, slowed to 20 MB/s a connection and 30 ms a request. They serve
from memory and discard what is uploaded, so that they leave the processor to the clients. Needs the AWS CLI.

With --least-budgets it times nothing, and gives each job's least budget, and its memory at that.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import SETTINGS, Checkpoint, preset_sizes, shrunk
from tests.support import servers
from tests.support.buckets import mock_s3
from tests.support.faulty_server import Link, faulty_server
from tests.support.gcs import mock_gcs
from tests.support.hub import hub_environment, mock_hub

LINK = Link(bytes_a_second=20e6, seconds_a_request=0.03)
WITH_XET = ["env", "HF_HUB_DISABLE_XET=0"]


class Job(NamedTuple):
    name: str
    command: list[object]
    rival: str = ""  # The name of the job that it is held against.
    target: float = 0  # As a multiple of that one's speed.


@dataclass
class Services:
    checkpoint: bytes

    @contextmanager
    def running(self, home: Path) -> Iterator[None]:
        with ExitStack() as stack:
            self.web, self.s3, self.gcs, self.hub = map(
                stack.enter_context, (faulty_server({}), mock_s3(), mock_gcs(), mock_hub())
            )
            self.all = (self.web, self.s3, self.gcs, self.hub, self.hub.cdn)
            hash(self.checkpoint)  # It is remembered, so that no timed job waits for it.
            environment = hub_environment(self.hub, home) | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
            os.environ.clear()
            os.environ.update(environment | servers.s3_environment(self.s3.url))
            os.environ.update(servers.gcs_environment(self.gcs.url))
            yield

    def reset(self, link: Link | None) -> None:
        for server in self.all:
            server.link, server.largest_kept, server.requests, server.files = link, MIB, [], {}
        for server in (self.web, self.s3, self.gcs):
            server.files = {"bucket/run/streaming_params": self.checkpoint}
        self.hub.repositories = {}

    def bytes_fetched(self) -> int:
        return sum(request.end - request.start for server in self.all for request in server.requests)


def _jobs(source: Path, converted: Path, output: Path) -> list[Job]:
    def convert(*ends: object) -> list[object]:
        return [*STREAMCONV, "convert", *ends, *SETTINGS, "--quiet"]

    stored, aws = "bucket/run/streaming_params", ["aws", "s3", "cp", "--only-show-errors"]
    hf_upload = [Path(sys.executable).with_name("hf"), "upload", "org/new", converted, "--quiet"]
    return [
        Job("`aws s3 cp`, down", [*aws, f"s3://{stored}", output / "copy"]),
        Job("From S3", convert(f"s3://{stored}", output), "`aws s3 cp`, down", 1.5),
        Job("From GCS", convert(f"gs://{stored}", output), "`aws s3 cp`, down", 1.5),
        Job("`aws s3 cp`, up", [*aws, source, "s3://bucket/copy"]),
        Job("To S3", convert(source, "s3://bucket/new"), "`aws s3 cp`, up", 1.5),
        Job("To GCS", convert(source, "gs://bucket/new"), "`aws s3 cp`, up", 1.5),
        Job("`hf upload`, LFS", hf_upload),
        Job("To the Hub, LFS", convert(source, "hf://org/new"), "`hf upload`, LFS", 1),
        Job("`hf upload`, Xet", [*WITH_XET, *hf_upload]),
        Job("To the Hub, Xet", [*WITH_XET, *convert(source, "hf://org/new")], "`hf upload`, Xet", 1),
    ]


def _time(jobs: list[Job], services: Services, prepare: Callable[[Link], None]) -> Iterator[str]:
    """Yields the names of those that miss their target, or fetch bytes twice."""
    row("Job", "Time", "CPU", "Connections' worth", "Of the rival's speed", "Target", "Fetched", "Resident")
    seconds, size = {}, len(services.checkpoint)
    for job in jobs:
        prepare(LINK)
        run = measure.measure(job.command, quiet=not job.rival)
        seconds[job.name], fetched = run.seconds, services.bytes_fetched() / size
        speed = seconds.get(job.rival, 0) / run.seconds
        times = f"{run.seconds:.1f} s", f"{run.cpu_seconds:.1f} s"
        verdict = (f"{speed:.2f}", job.target, f"{fetched:.2f}") if job.rival else ("", "", "")
        connections = size / run.seconds / LINK.bytes_a_second
        row(job.name, *times, f"{connections:.1f}", *verdict, f"{run.peak_resident / MIB:.0f} MiB")
        if job.rival and (speed < job.target or fetched > 1.02):
            yield job.name


def _least_budgets(jobs: list[Job], prepare: Callable[[None], None], scratch: Path) -> Iterator[str]:
    """Raise the budget to what each refusal names. Yields the jobs that exceed it, or 160 MiB."""
    row("Job", "Least budget", "In all at that")
    for job in jobs:
        budget = 40
        while True:
            prepare(None)
            command = [*job.command, f"--max-memory={budget}MiB"]
            said = subprocess.run(list(map(str, command)), stderr=subprocess.PIPE, text=True).stderr
            if not (named := re.search(r"(?:least|works is) (\d+)MiB", said)):
                break
            budget = int(named[1])
        prepare(None)
        peak = measure.measure(command, scratch).peak_bytes / MIB
        row(job.name, f"{budget}MiB", f"{peak:.0f} MiB")
        if not peak <= budget <= 160:
            yield job.name


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--only", default="", help="a pattern for the names of our jobs, such as 'S3|GCS'")
    parser.add_argument("--least-budgets", action="store_true")
    args = parser.parse_args()
    if not (shutil.which("aws") or args.least_budgets):
        raise SystemExit("the AWS CLI is needed for comparison: pip install awscli")
    sizes = shrunk(replace(preset_sizes("7b", args.layers), vocab=32_000), args.tiny)

    with measure.scratch(args.folder) as scratch:
        source = Checkpoint(sizes).write(scratch / "streaming_params")
        converted, output = scratch / "converted", scratch / "output"
        subprocess.run([*STREAMCONV, "convert", source, converted, *SETTINGS, "--quiet"], check=True)
        services, jobs = Services(source.read_bytes()), _jobs(source, converted, output)
        ours = [job for job in jobs if job.rival and re.search(args.only, job.name)]

        def prepare(link: Link | None) -> None:
            services.reset(link)
            measure.remove(scratch / "home")  # Xet remembers there what it has sent.
            measure.remove(output)
            output.mkdir()
            measure.make_cold(scratch, pause=0)

        with services.running(scratch / "home"):
            print(f"{len(services.checkpoint) / 1e9:.2f} GB at 7b's widths\n")
            if args.least_budgets:
                return measure.exit_code(list(_least_budgets(ours, prepare, scratch)))
            rivals = {job.rival for job in ours}
            chosen = [job for job in jobs if job in ours or job.name in rivals]
            return measure.exit_code(list(_time(chosen, services, prepare)))


if __name__ == "__main__":
    raise SystemExit(main())
