"""Memory between buckets on loopback, at 65b's widths. Needs scripts/install-test-tools."""

from __future__ import annotations

import os
from contextlib import suppress

from s3fs import S3FileSystem

from benchmarks import measure
from benchmarks.measure import MIB, STREAMCONV, row
from benchmarks.synthetic import Checkpoint, preset_sizes
from tests.support import servers


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--max-memory", nargs="+", default=["256MiB", "176MiB"])
    args = parser.parse_args()
    with measure.scratch(args.folder) as folder, servers.seaweedfs(folder) as endpoint:
        os.environ.update(servers.s3_environment(endpoint))
        s3 = S3FileSystem()

        def is_ready() -> bool:
            with suppress(OSError):
                s3.makedirs("bucket", exist_ok=True)
                return bool(s3.pipe_file("bucket/probe", bytes(100_000)))
            return False

        servers.wait_until(is_ready)
        source = Checkpoint(preset_sizes("65b", args.layers)).write(folder / "streaming_params")
        s3.put_file(str(source), "bucket/run/streaming_params", max_concurrency=2)
        print(f"{source.stat().st_size / 1e9:.1f} GB from S3 to S3")
        row("Command", "--max-memory", "Time", "Peak RSS")
        for budget in args.max_memory:
            for command in ("convert", "verify"):
                flags = ["--set=head_dim=128", "--quiet", "--overwrite", f"--max-memory={budget}"]
                run = measure.measure([*STREAMCONV, command, "s3://bucket/run", "s3://bucket/hf", *flags])
                row(command, budget, f"{run.seconds:.0f} s", f"{run.peak_bytes / MIB:.0f} MiB")


if __name__ == "__main__":
    main()
