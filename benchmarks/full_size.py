"""The whole 65b preset through the real command, on a disk that cannot hold it.

The source is made on the fly behind a loopback range server, or is a sparse file in which every
509th row has values. Each shard is compared in full with the generator as soon as it is finished,
and then emptied. Since that frees the space, the converter is told that the disk is large enough.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from benchmarks import measure
from benchmarks.measure import MIB, row
from benchmarks.synthetic import SETTINGS, Checkpoint, preset_sizes, shrunk
from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM

HEAD_DIM = 128
_RULES = {rule.hf: rule for rule in Llama.anatomy.rules}
_WITH_A_LARGE_DISK = """
import shutil, sys, types
from streamconv.cli.main import main
shutil.disk_usage = lambda path: types.SimpleNamespace(total=2**50, free=2**50)
sys.exit(main())
"""


@contextmanager
def range_server(checkpoint: Checkpoint, sent: list[int]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(ConnectionResetError):  # The client's idle connections die with it.
                super().handle()

        def do_GET(self) -> None:
            if self.path != "/streaming_params":
                self.send_error(404)
                return
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{checkpoint.size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.send_header("ETag", '"1"')
            self.end_headers()
            sent.append(last + 1 - first)
            self.wfile.writelines(checkpoint.pieces(first, last + 1))

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/streaming_params"
        server.shutdown()


def check_shard(descriptor: int, checkpoint: Checkpoint, head_dim: int = HEAD_DIM) -> int:
    """Compare every value, empty the file while keeping its length, and return the count of tensors."""
    with open(descriptor, "r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
        del header["__metadata__"]
        for name, entry in header.items():
            role = _RULES[re.sub(r"\d+", "{layer}", name)]
            values = checkpoint.arrays[EASYLM.name_of(role, "".join(re.findall(r"\d+", name)))]
            order = np.arange(values.columns)
            if role.rotary:
                order = order.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
            count = values.columns if role.transposed else values.rows
            file.seek(start + entry["data_offsets"][0])
            for first in range(0, count, 32):
                end = min(first + 32, count)
                wanted = (
                    values.source_columns(order[first:end])
                    if role.transposed
                    else values.source_rows(first, end)
                )
                if not np.array_equal(
                    np.frombuffer(file.read(wanted.nbytes), wanted.dtype), wanted.reshape(-1)
                ):
                    raise SystemExit(f"{name} is wrong near row {first}")
        size = os.fstat(descriptor).st_size
        _punch_out(descriptor, size)
    return len(header)


def _punch_out(descriptor: int, size: int) -> None:
    """In one step: were the file truncated and grown again, the converter might see it short."""
    keep_size_and_punch_hole = 3
    if ctypes.CDLL(None).fallocate(
        descriptor, keep_size_and_punch_hole, ctypes.c_long(0), ctypes.c_long(size)
    ):
        raise SystemExit("this file system cannot punch holes")


def convert_and_check(
    source: object, folder: Path, checkpoint: Checkpoint, budget: str
) -> tuple[measure.Run, int, int]:
    checks: dict[str, Future[int]] = {}
    peak_disk, output = 0, folder / "output"
    with ThreadPoolExecutor(1) as checker:

        def watch() -> int:
            """A shard's cached pages are the converter's until the checker gets it."""
            nonlocal peak_disk
            cached = 0
            with suppress(FileNotFoundError):  # A file may be renamed while we look.
                paths = list(output.rglob("model-*"))
                peak_disk = max(peak_disk, sum(path.stat().st_blocks * 512 for path in paths))
                for path in paths:
                    name = path.name.partition(".")[0]
                    if name not in checks:
                        cached += measure.cached_bytes(path)
                        if path.name.endswith((".ready", ".safetensors")):
                            checks[name] = checker.submit(check_shard, os.open(path, os.O_RDWR), checkpoint)
            return cached

        command = [sys.executable, "-c", _WITH_A_LARGE_DISK, "convert", source, output, "--quiet", *SETTINGS]
        run = measure.measure([*command, f"--max-memory={budget}"], folder / "source", watch)
        watch()
    return run, sum(check.result() for check in checks.values()), peak_disk


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--source", choices=["server", "sparse"], default="sparse")
    parser.add_argument("--max-memory", default="64MiB")
    args = parser.parse_args()
    sizes, sent = shrunk(preset_sizes("65b", args.layers), args.tiny), []
    checkpoint = Checkpoint(sizes, row_step=509 if args.source == "sparse" else 1)
    with measure.scratch(args.folder) as folder, range_server(checkpoint, sent) as url:
        (folder / "source").mkdir()
        source = checkpoint.write(folder / "source/streaming_params") if args.source == "sparse" else url
        measure.make_cold(folder)
        run, checked, disk = convert_and_check(source, folder, checkpoint, args.max_memory)
    if checked != len(checkpoint.arrays):
        raise SystemExit(f"only {checked} of {len(checkpoint.arrays)} tensors were checked")
    size = checkpoint.size / 1e9
    fetched = f"{sum(sent) / checkpoint.size:.5f} times, in {len(sent):,} requests" if sent else ""
    row("Tensors checked", "Size", "Time", "Memory in all", "Calls per GB", "Peak disk", "Fetched")
    figures = f"{run.seconds:.0f} s", f"{run.peak_bytes / MIB:.1f} MiB", f"{run.calls / size:,.0f}"
    row(checked, f"{size:.1f} GB", *figures, f"{disk / 1e9:.1f} GB", fetched)


if __name__ == "__main__":
    main()
