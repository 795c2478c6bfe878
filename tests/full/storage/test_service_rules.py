"""What S3, R2 and GCS document or are known to do, on mocks, through the real client libraries."""

import contextlib
import itertools
import threading
import time

import pytest

import streamconv
from streamconv.basics.memory import Budget
from streamconv.engine import plan
from streamconv.storage import open_file, open_folder, open_writable_folder
from streamconv.storage.connections import Connections
from streamconv.storage.remote import lease, retries
from streamconv.storage.remote.objects import remote_object
from streamconv.storage.temporary import MemoryFile
from tests.support import DATA, contents, servers
from tests.support.buckets import DIRECTORY_BUCKET, client_settings, mock_s3
from tests.support.checkpoints import FLAGS, SETTINGS, random_params, save
from tests.support.faulty_server import first
from tests.support.gcs import mock_gcs

MIB = 2**20
BUCKETS = ["s3://bucket", "s3://r2-bucket", f"s3://{DIRECTORY_BUCKET}", "gs://bucket"]


@pytest.fixture(scope="module")
def mocks():
    with (
        mock_s3() as amazon,
        mock_gcs() as google,
        client_settings(servers.s3_environment(amazon.url) | servers.gcs_environment(google.url)),
    ):
        yield {"s3": amazon, "gs": google}


@pytest.fixture
def url():
    return "s3://bucket"


@pytest.fixture
def server(mocks, url, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    server = mocks[url[:2]]
    server.files.clear()
    server.requests.clear()
    server.fault = lambda _: None
    return server


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A checkpoint whose shards go in several parts, and its folder."""
    folder = tmp_path_factory.mktemp("large")
    source = save(folder / "model", random_params(vocab=9000, hidden=512, ffn=5000, layers=2, head_dim=128))
    streamconv.convert(source, folder / "hf", settings=SETTINGS)
    return source, folder / "hf"


def shown(server):
    return {
        name.split("/", 2)[2]: data for name, data in server.files.items() if "/.streamconv-proof" not in name
    }


def upload(url, content):
    """In parts, as a shard is."""
    target = remote_object(f"{url}/x/file")
    target.retried(target.upload, MemoryFile.of(content), Connections(2))


def is_part(request):
    return request.method == "PUT" and int(request.headers.get("Content-Length", 0)) > MIB


def is_copy(request):
    return "x-amz-copy-source" in request.headers or (
        "/compose" in request.path and ".ready/" not in request.path
    )


def is_joining(request):
    return request.method == "POST" and ("uploadId" in request.path or "/compose" in request.path)


@pytest.mark.parametrize("url", BUCKETS)
def test_there_and_back_under_each_services_rules(server, url, large, out, monkeypatch):
    monkeypatch.setattr(plan, "LEAST_PART_BYTES", 9 * MIB)
    source, folder = large
    streamconv.convert(source, f"{url}/hf", settings=SETTINGS)
    assert shown(server) == contents(folder)
    streamconv.verify(source, f"{url}/hf")

    streamconv.to_easylm(folder, out)
    streamconv.to_easylm(f"{url}/hf", f"{url}/back/out")
    assert shown(server)["out"] == out.read_bytes()
    assert not [name for name in server.files if "partial" in name]


@pytest.mark.parametrize("url", BUCKETS[:3])
def test_a_large_object_is_copied_in_parts(server, url):
    content = server.files[f"{url[5:]}/x/staged"] = bytes(range(251)) * (130 * MIB // 251)
    open_writable_folder(f"{url}/x").move("staged", "file")
    assert shown(server) == {"file": content}
    assert sum(map(is_copy, server.requests)) == 2


@pytest.mark.parametrize("url", ["gs://bucket"])
def test_more_objects_are_joined_than_one_request_composes(server, url):
    parts = {str(number): b"%d," % number for number in range(70)}
    server.files |= {f"bucket/x/{name}": content for name, content in parts.items()}
    open_writable_folder(f"{url}/x").join(list(parts), "file", connections=4)
    assert server.files["bucket/x/file"] == b"".join(parts.values())


@pytest.mark.parametrize("url", ["s3://bucket", "gs://bucket"])
def test_parts_and_ranges_move_side_by_side(server, url, large):
    def meeting(count, is_meant):
        met, seen = threading.Barrier(count), itertools.count()
        server.fault = lambda request: is_meant(request) and next(seen) < count and met.wait(20) and None
        return met

    parts = meeting(2, is_part)
    streamconv.convert(large[0], f"{url}/hf", settings=SETTINGS)
    ranges = meeting(4, lambda request: request.end - request.start > MIB)
    name = "model-00003-of-00003.safetensors"
    assert open_file(f"{url}/hf/{name}").read(0, 2**30) == (large[1] / name).read_bytes()
    assert not (parts.broken or ranges.broken)


@pytest.mark.parametrize("url", ["s3://bucket", "gs://bucket"])
def test_parts_that_were_joined_although_the_reply_was_lost(server, url):
    server.fault = first(1, is_joining, "late")
    upload(url, bytes(17 * MIB))
    assert shown(server) == {"file": bytes(17 * MIB)}


@pytest.mark.parametrize("url", ["s3://bucket", "gs://bucket"])
def test_a_refusal_is_given_in_the_services_words(server, url, cli):
    reason = "The bucket has used up its quota"
    server.fault = lambda _: (
        403,
        "QuotaExceeded",
        f"{reason}\n\x9b2J X-Amz-Security-Token=SECRET Bearer SECRET",
    )
    outcome = cli("inspect", f"{url}/model")
    outcome.refused("HTTP 403", reason)
    assert not any(word in outcome.err for word in ("SECRET", "\x9b"))


def test_expired_credentials_are_named(server, url, cli):
    server.fault = lambda _: (400, "ExpiredToken", "The provided token has expired.")
    cli("inspect", f"{url}/model").refused("have expired")


def test_a_service_without_conditional_writes(server, url, out):
    server.fault = lambda request: "If-None-Match" in request.headers and (501, "NotImplemented", "")
    streamconv.convert(DATA / "gqa", f"{url}/hf")
    streamconv.convert(DATA / "gqa", out)
    assert shown(server) == contents(out)


@pytest.mark.parametrize("url", BUCKETS)
def test_a_listing_of_several_pages(server, url):
    names = [f"step {number}+%" for number in range(12)]
    server.files |= {f"{url[5:]}/run/{path}": b"ab" for name in names for path in (name, f"{name}s/file")}
    folder = open_folder(f"{url}/run")
    assert folder.files() == dict.fromkeys(names, 2)
    assert sorted(folder.subfolders()) == sorted(f"{name}s" for name in names)
    assert (folder.open(names[0]).read(0, 2), folder.open(names[0]).modified) == (b"ab", 1767225600)


@pytest.mark.parametrize("url", BUCKETS[:3])
def test_killed_uploads_are_aborted_page_by_page(server, url):
    server.uploads = {f"u{n}": {"name": f"{url[5:]}/hf/{'ours' if n else 'theirs'}{n}"} for n in range(12)}
    open_writable_folder(f"{url}/hf").abort_uploads(lambda path: path.startswith("ours"))
    assert list(server.uploads) == ["u0"]


def is_lock_write(request):
    return request.method == "PUT" and request.path.endswith("/lock")


def test_a_renewal_that_stalls_is_followed_by_another(server, url, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LONGEST_RENEWAL_SECONDS", 0.3)
    with open_writable_folder(f"{url}/x").lock("partial"):
        server.fault = first(1, is_lock_write, "stall")
        server.requests.clear()
        servers.wait_until(lambda: sum(map(is_lock_write, server.requests)) >= 2)
    assert not server.files


def test_a_failed_renewal_does_not_replace_a_newcomers_lock(server, url, monkeypatch):
    def taken_meanwhile(request):
        if is_lock_write(request):
            server.files["bucket/x/partial/lock"], server.fault = b"theirs", lambda _: None
            server.requests.clear()
            return 503
        return None

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    with open_writable_folder(f"{url}/x").lock("partial"):
        server.fault = taken_meanwhile
        servers.wait_until(lambda: server.fault is not taken_meanwhile and len(server.requests) >= 2)
    assert server.files == {"bucket/x/partial/lock": b"theirs"}


def test_ctrl_c_tries_only_once_to_release_the_lock(server, url):
    with contextlib.suppress(KeyboardInterrupt), open_writable_folder(f"{url}/x").lock("partial"):
        server.fault = lambda _: 503
        server.requests.clear()
        raise KeyboardInterrupt
    assert len(server.requests) == 1


@pytest.mark.parametrize("url", ["gs://bucket"])
def test_two_copies_of_one_upload_do_not_remove_each_others_pieces(server, url):
    def write():
        upload(url, bytes(17 * MIB))

    def second_copy_overtakes(request):
        if is_joining(request):
            server.fault = lambda _: None
            write()

    server.fault = second_copy_overtakes
    write()
    assert shown(server) == {"file": bytes(17 * MIB)}


@pytest.mark.parametrize(("spare", "is_side_by_side"), [(7 * MIB, False), (200 * MIB, True)])
def test_a_join_takes_only_the_connections_that_the_budget_pays_for(
    server, url, large, monkeypatch, spare, is_side_by_side
):
    monkeypatch.setattr(plan, "LEAST_PART_BYTES", 9 * MIB)
    monkeypatch.setattr(Budget, "spare", lambda _, least: 100 * MIB + least if least else spare)
    copying, counts = [], []

    def count_copies(request):
        if is_copy(request) and "uploadId" in request.path:
            copying.append(request)
            time.sleep(0.1)
            counts.append(len(copying))
            copying.remove(request)

    server.fault = count_copies
    streamconv.to_easylm(large[1], f"{url}/back/out")
    assert (max(counts) > 1) == is_side_by_side


@pytest.mark.parametrize("url", ["s3://bucket", "gs://bucket"])
def test_progress_says_publishing_while_the_bucket_copies(server, url, large, cli):
    server.fault = first(1, is_copy, 409)  # No client retries that by itself.
    lines = cli("convert", large[0], f"{url}/hf", *FLAGS).err.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["publishing", "retrying", "100%"]


def test_a_lock_whose_reply_was_lost_is_still_ours(server, url):
    server.fault = first(1, is_lock_write, "late")
    with open_writable_folder(f"{url}/x").lock("partial") as check:
        check()
    assert not server.files


@pytest.mark.parametrize("url", BUCKETS)
@pytest.mark.parametrize("size", [MIB + 1, 17 * MIB])
def test_an_upload_that_arrives_damaged_is_sent_again(server, url, size):
    server.fault = first(1, lambda request: int(request.headers.get("Content-Length", 0)) > MIB, "flip")
    upload(url, bytes(size))
    assert server.files[f"{url[5:]}/x/file"] == bytes(size)


def test_an_upload_that_someone_aborted_starts_again(server, url):
    server.files["bucket/x/file"], joins = b"\x01" * (17 * MIB), itertools.count()
    server.fault = lambda request: is_joining(request) and next(joins) == 0 and server.uploads.clear()
    upload(url, bytes(17 * MIB))
    assert shown(server) == {"file": bytes(17 * MIB)}


@pytest.mark.parametrize("url", ["s3://bucket", "gs://bucket"])
def test_the_top_of_a_bucket_is_a_folder_and_no_file(server, url, cli):
    streamconv.convert(DATA / "gqa", url)
    assert (cli("verify", DATA / "gqa", url).code, "bucket/config.json" in server.files) == (0, True)
    with pytest.raises(streamconv.StorageError, match="is a bucket"):
        open_file(url)
