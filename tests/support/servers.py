"""Real servers on loopback, and client settings that can reach nothing else."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

from tests.support import TOOLS

LOOPBACK = "127.0.0.1"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextlib.contextmanager
def _running(command, folder, port):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(lambda: _listening(port) or process.poll() is not None)
        assert process.poll() is None, (folder / "log").read_text()
        yield f"http://{LOOPBACK}:{port}"
    finally:
        process.kill()
        process.wait()


def nginx(folder, root):
    (port,) = free_ports(1)
    temporary = "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"{'user root root;' if os.geteuid() == 0 else ''}"
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ {temporary} sendfile on;"
        f"log_format bytes '$body_bytes_sent'; access_log {folder}/access.log bytes;"
        f"server {{ listen {LOOPBACK}:{port}; root {root}; }} }}"
    )
    command = [TOOLS / "servers/bin/nginx", "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"]
    return _running(command, folder, port)


def seaweedfs(folder):
    parts = [
        f"{part}.{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("port", "port.grpc")
    ]
    ports = free_ports(len(parts))
    keys = [{"accessKey": "dummy", "secretKey": "dummy-secret"}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        TOOLS / "servers/bin/weed",
        "server",
        f"-ip={LOOPBACK}",
        f"-ip.bind={LOOPBACK}",
        f"-dir={folder}",
    ]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=2048", "-volume.max=100"]
    command += ["-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    command += [f"-{part}={port}" for part, port in zip(parts, ports, strict=True)]
    return _running(command, folder, ports[0])


def gcs_emulator(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", f"--host={LOOPBACK}", f"--port={port}"]
    return _running([*command, "--in-memory", "--default-bucket=bucket", "--quiet"], folder, port)


def s3_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def gcs_environment(endpoint):
    return {
        "STORAGE_EMULATOR_HOST": endpoint,
        "NO_GCE_CHECK": "true",
    }
