"""nginx, SeaweedFS as S3, and a GCS emulator."""

import contextlib
import functools
import gzip
import itertools
import os
import shutil
import subprocess
import sys
import threading
import uuid

import boto3
import numpy as np
import pytest
from botocore.exceptions import ClientError
from google.cloud.storage import Client

import streamconv
from streamconv import StorageError
from streamconv.engine import plan
from streamconv.storage.remote import lease
from streamconv.storage.remote.s3 import S3Object
from streamconv.storage.temporary import UploadedWhenFinished
from tests.support import COMMAND, DATA, contents, servers
from tests.support.buckets import client_settings
from tests.support.checkpoints import SETTINGS, naive_conversion, random_params, save, save_folder
from tests.support.states import assert_old_new_or_nothing, visible, without_proof

LARGE = {"vocab": 9000, "hidden": 512, "ffn": 2000, "layers": 2, "head_dim": 128}


def test_nginx_sends_the_weights_once_and_no_optimizer_state(tmp_path, out):
    params = random_params(**LARGE)
    state = {f"params/params/{name}": value for name, value in params.items()} | {"step": np.int32(5)}
    state |= {
        f"opt_state/0/{moment}/params/{name}": value for moment in "mv" for name, value in params.items()
    }
    source = save(tmp_path / "www/streaming_train_state", state)
    with servers.nginx(tmp_path, tmp_path / "www") as url:
        streamconv.convert(f"{url}/{source.name}", out, settings=SETTINGS)
        replies = list(map(int, (tmp_path / "access.log").read_text().split()))
        streamconv.verify(f"{url}/{source.name}", out)
    streamconv.verify(source, out)
    assert 1 <= sum(replies) / sum(value.nbytes for value in params.values()) < 1.02
    assert sum(size > 2000 for size in replies) < 2 * len(params)


def test_behind_nginx_another_model_of_the_same_size_and_time_is_not_already_converted(
    tmp_path, run_folder, out
):
    checkpoint = run_folder / "streaming_params"
    content = checkpoint.read_bytes()
    os.utime(checkpoint, (2e9, 2e9))
    with servers.nginx(tmp_path, run_folder) as url:
        streamconv.convert(f"{url}/streaming_params", out)
        checkpoint.write_bytes(content[:-2] + b"\x01\x3c")
        os.utime(checkpoint, (2e9, 2e9))
        with pytest.raises(streamconv.InputError, match="already holds another model"):
            streamconv.convert(f"{url}/streaming_params", out)


def accepts_writes():
    with contextlib.suppress(ClientError):
        boto3.Session().client("s3").create_bucket(Bucket="bucket")
    with contextlib.suppress(ClientError):
        return boto3.Session().client("s3").put_object(Bucket="bucket", Key="probe", Body=bytes(100_000))
    return False


@pytest.fixture(scope="module", autouse=True)
def buckets(tmp_path_factory):
    with (
        servers.seaweedfs(tmp_path_factory.mktemp("s3")) as s3,
        servers.gcs_emulator(tmp_path_factory.mktemp("gcs")) as emulator,
        client_settings(servers.s3_environment(s3) | servers.gcs_environment(emulator)),
    ):
        servers.wait_until(lambda: accepts_writes())
        yield


@functools.cache
def bucket_of(scheme):
    return boto3.Session().resource("s3").Bucket("bucket") if scheme == "s3" else Client().bucket("bucket")


class Prefix:
    """A new place in a bucket, which is filled and read by the service's own client."""

    def __init__(self, scheme):
        self.key, self.is_s3, self.bucket = uuid.uuid4().hex, scheme == "s3", bucket_of(scheme)
        self.url = f"{scheme}://bucket/{self.key}"

    def put(self, files):
        for name, content in files.items():
            if self.is_s3:
                self.bucket.put_object(Key=f"{self.key}/{name}", Body=content)
            else:
                self.bucket.blob(f"{self.key}/{name}").upload_from_string(content)
        return self

    def listed(self):
        if self.is_s3:
            return [each.key for each in self.bucket.objects.filter(Prefix=self.key) if each.key[-1] != "/"]
        return [each.name for each in self.bucket.list_blobs(prefix=self.key)]

    def _get(self, key):
        if self.is_s3:
            return self.bucket.Object(key).get()["Body"].read()
        return self.bucket.blob(key).download_as_bytes()

    def contents(self):
        return without_proof({key.partition("/")[2]: self._get(key) for key in self.listed()})


@pytest.fixture(params=["s3", "gs"])
def scheme(request):
    return request.param


def converted_locally(source, folder, **options):
    streamconv.convert(source, folder, **options)
    return contents(folder)


@pytest.mark.parametrize("output_scheme", ["s3", "gs"])
def test_from_bucket_to_bucket(cli, tmp_path, scheme, output_scheme):
    source, output = (
        Prefix(scheme).put(contents(DATA / "sample")),
        Prefix(output_scheme).put({"README.md": b"mine"}),
    )
    tokenizer = ["--tokenizer", f"{source.url}/tokenizer.model"]
    subprocess.run([*COMMAND, "convert", source.url, output.url + "/", *tokenizer], check=True)
    wanted = converted_locally(DATA / "sample", tmp_path, tokenizer=DATA / "sample")
    assert output.contents() == wanted | {"README.md": b"mine"}
    assert cli("verify", source.url, output.url, *tokenizer).code == 0
    assert streamconv.score(output.url).loss == streamconv.score(tmp_path).loss
    assert "already holds" in cli("convert", source.url, output.url).out
    cli("convert", source.url, output.url, "--dtype=fp16").refused("--overwrite")

    name = "model-00002-of-00004.safetensors"
    output.put({name: wanted[name][:-1] + b"\x01"})
    cli("verify", source.url, output.url).refused("model.layers.1.", "differs")


@pytest.mark.parametrize(("free", "held"), [(100e6, 2), (1e9, 4)])
def test_uploads_overlap_and_hold_as_many_shards_as_the_disk_allows(
    tmp_path, out, scheme, monkeypatch, free, held
):
    usage = shutil.disk_usage(tmp_path)._replace(free=int(free))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr("streamconv.engine.execute.is_tmpfs", lambda _: False)
    source, output = save(tmp_path / "model", random_params(**LARGE | {"layers": 4})), Prefix(scheme)
    kind, open_shards, most, all_are_open = UploadedWhenFinished, set(), [], threading.Event()
    create, finish, close = kind.__init__, kind.finish, kind.close

    def counted_create(file, size, upload):
        create(file, size, upload)
        open_shards.add(file)
        most.append(len(open_shards))
        if len(open_shards) == held:
            all_are_open.set()

    monkeypatch.setattr(kind, "__init__", counted_create)
    monkeypatch.setattr(kind, "finish", lambda file: (all_are_open.wait(30), finish(file)))
    monkeypatch.setattr(kind, "close", lambda file: (open_shards.discard(file), close(file)))
    streamconv.convert(source, output.url, settings=SETTINGS)
    assert max(most) == held
    assert output.contents() == converted_locally(source, out, settings=SETTINGS)


def test_messages(cli, scheme, out):
    source = Prefix(scheme).put({"streaming_params_1": b"", "streaming_params_2": b""})
    cli("convert", source.url, out).refused("several checkpoints")
    cli("inspect", f"{source.url}/absent").refused("does not exist (HTTP 404)")
    # SeaweedFS would make it.
    cli("convert", DATA / "gqa", "gs://no-such-bucket/x").refused("no-such-bucket")


def test_wrong_s3_credentials(cli):
    with client_settings({"AWS_SECRET_ACCESS_KEY": "wrong-SECRET"}):
        outcome = cli("inspect", "s3://bucket/probe")
    outcome.refused("HTTP 403")
    assert "SECRET" not in outcome.err


def test_a_changed_object(scheme, out):
    files = contents(DATA / "gqa")
    source = Prefix(scheme).put(files)
    changed = {"streaming_params": files["streaming_params"][:-1] + b"\x01"}
    with pytest.raises(streamconv.SourceChangedError):
        streamconv.convert(source.url, out, on_start=lambda _: source.put(changed))
    assert not out.exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_every_change_to_the_bucket_fails_in_turn(tmp_path, overwrite, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0)
    new = converted_locally(DATA / "tied", tmp_path / "new")
    old = converted_locally(DATA / "tied", tmp_path / "old", dtype="fp16") if overwrite else {}
    for nth in itertools.count(1):
        output, calls = Prefix("s3").put(old), itertools.count(1)

        def failing(method, nth=nth, calls=calls):
            def call(target, *args, **kwargs):
                if not target.location.endswith("/lock") and next(calls) >= nth:
                    raise StorageError("refused")
                return method(target, *args, **kwargs)

            return call

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(StorageError):
            for name in ("upload", "put", "join", "delete"):
                patch.setattr(S3Object, name, failing(getattr(S3Object, name)))
            streamconv.convert(DATA / "tied", output.url, overwrite=overwrite)
            break
        assert_old_new_or_nothing(output.contents(), old, new)
        result = streamconv.convert(DATA / "tied", output.url, overwrite=overwrite)
        assert (output.contents(), result.resumed_shards) == (new, min(nth - 1, 3))
    assert nth > 10  # Three shards and four small files are uploaded, and at least the shards are copied.
    assert visible(output.contents()) == new


HANGS_AT_THE_END = """
import sys, time, streamconv
from streamconv.storage.remote import lease
lease.RENEW_SECONDS = 0.1
streamconv.convert(*sys.argv[1:], on_progress=lambda done, total: done == total and time.sleep(600))
"""


def test_a_live_run_keeps_its_lock_and_a_killed_one_loses_it(cli, tmp_path, scheme, monkeypatch):
    output, scratch = Prefix(scheme), tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-c", HANGS_AT_THE_END, DATA / "gqa", output.url]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        try:
            servers.wait_until(lambda: sum(".ready" in path for path in output.listed()) >= 2)
            cli("convert", DATA / "gqa", output.url).refused("another streamconv command")
        finally:
            process.kill()
    assert not list(scratch.iterdir())
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.5)
    assert streamconv.convert(DATA / "gqa", output.url).resumed_shards >= 2
    assert output.contents() == converted_locally(DATA / "gqa", tmp_path / "local")


def test_a_run_that_lost_its_lock_does_not_publish():
    output = Prefix("s3")
    with pytest.raises(StorageError, match="taken by another streamconv command"):
        streamconv.convert(
            DATA / "gqa", output.url, on_start=lambda _: output.put({".streamconv-partial/lock": b"x"})
        )
    assert visible(output.contents()) == {}


def test_steps_in_a_bucket(scheme):
    files = contents(DATA / "gqa")
    source = Prefix(scheme).put(
        {f"checkpoint_{step}/{name}": data for step in (9, 10) for name, data in files.items()}
    )
    output = Prefix(scheme)
    assert list(streamconv.convert(source.url, output.url, step="all").steps) == [9, 10]
    assert all(
        done.already_done for done in streamconv.convert(source.url, output.url, step="all").steps.values()
    )
    streamconv.verify(source.url, f"{output.url}/step-10", step="latest")


def test_the_way_back_is_joined_in_the_bucket(tmp_path, out, scheme, monkeypatch):
    monkeypatch.setattr(plan, "LEAST_PART_BYTES", 5 * 2**20)
    folder = save_folder(tmp_path / "hf", naive_conversion(random_params(**LARGE), 128))
    source, output = Prefix(scheme), Prefix(scheme)
    source.put({f"hf/{name}": content for name, content in contents(folder).items()})
    streamconv.to_easylm(folder, out)
    streamconv.to_easylm(f"{source.url}/hf", f"{output.url}/out")
    assert output.contents() == {"out": out.read_bytes(), "out.json": out.with_suffix(".json").read_bytes()}
    assert streamconv.to_easylm(f"{source.url}/hf", f"{output.url}/out").already_done


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_small_files_that_are_stored_with_gzip_encoding_are_read(scheme, out):
    source, folder = Prefix(scheme), DATA / "reverse_gqa/hf"
    source.put(contents(folder))
    key, packed = f"{source.key}/config.json", gzip.compress((folder / "config.json").read_bytes())
    if scheme == "gs":
        blob = source.bucket.blob(key)
        blob.content_encoding = "gzip"
        blob.upload_from_string(packed)
    else:
        source.bucket.put_object(Key=key, Body=packed, ContentEncoding="gzip")
    streamconv.convert(source.url, out)
    streamconv.verify(folder, out)


def test_a_gzip_encoded_checkpoint_is_refused(cli, out):
    source = Prefix("gs")
    blob = source.bucket.blob(f"{source.key}/streaming_params")
    blob.content_encoding = "gzip"
    blob.upload_from_string(gzip.compress((DATA / "gqa/streaming_params").read_bytes()))
    cli("convert", f"{source.url}/streaming_params", out).refused("gzip encoding")


def test_the_uploads_of_any_earlier_run_are_aborted_and_no_others():
    output, client = Prefix("s3"), bucket_of("s3").meta.client
    for key in (f".streamconv-partial/{'0' * 32}/x.ready", "model-00001-of-00009.safetensors", "theirs.tar"):
        client.create_multipart_upload(Bucket="bucket", Key=f"{output.key}/{key}")
    streamconv.convert(DATA / "gqa", output.url)
    uploads = client.list_multipart_uploads(Bucket="bucket", Prefix=output.key)["Uploads"]
    assert [upload["Key"] for upload in uploads] == [f"{output.key}/theirs.tar"]
