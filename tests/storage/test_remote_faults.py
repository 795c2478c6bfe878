"""Sources behind a server that misbehaves."""

import hashlib
import itertools
import json
import signal
import subprocess
import sys
import threading
import time

import pytest

import streamconv
from streamconv import storage
from streamconv.basics.arrays import READ_MARGIN
from streamconv.basics.dtypes import DType
from streamconv.basics.sizes import MIB
from streamconv.engine.execute import upload_connections
from streamconv.engine.schedule import make_schedule
from streamconv.storage.connections import (
    CONNECTION_MEMORY,
    MOST_CONNECTIONS,
    MOST_RANGES,
    RANGE_BYTES,
    UPLOADS_AT_ONCE,
)
from streamconv.storage.remote import retries, web
from streamconv.storage.remote.file import RemoteFile
from tests.engine.test_planning import REAL_WIDTHS, Above, model
from tests.support import CASES, COMMAND, DATA, arguments, contents
from tests.support.buckets import client_settings, mock_s3
from tests.support.checkpoints import (
    FLAGS,
    SETTINGS,
    assert_same_tensors,
    load_tensors,
    naive_conversion,
    random_params,
    save,
    stacked,
)
from tests.support.faulty_server import Handler, faulty_server
from tests.support.servers import free_ports, s3_environment

SECRET = "?X-Amz-Signature=SECRET%2Fa&b=c"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    with faulty_server(contents(DATA / "sample")) as server:
        server.source = f"{server.url}/streaming_params{SECRET}"
        yield server


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wanted")
    streamconv.convert(DATA / "sample", folder)
    return contents(folder)


def is_weights(request):
    return "streaming_params" in request.path and request.end - request.start > 11_000


@pytest.mark.parametrize(
    "fixture", ["flax_fp16", "gqa", "lora_adapter", "stacked_axis0", "stacked_axis1", "tulu_ppo_value"]
)
def test_each_kind_of_checkpoint_gives_the_same_bytes_from_a_url(cli, server, tmp_path, fixture):
    server.files = contents(DATA / fixture)
    source, flags = arguments(fixture)
    remote = [word.replace(str(DATA / fixture), server.url) for word in (source, *flags)]
    assert cli("convert", source, tmp_path / "local", *flags).code == 0
    assert cli("convert", f"params::{remote[0]}", tmp_path / "remote", *remote[1:]).code == 0
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert cli("verify", remote[0], tmp_path / "local", *remote[1:]).code == 0
    assert cli("inspect", *remote).code == 0


@pytest.mark.parametrize("fault", ["drop", "drop at once", "short range", 429, 500, 503])
def test_passing_faults_are_retried(server, out, wanted, fault):
    counts = {}

    def twice_for_each_range(request):
        seen = counts[request.path, request.end] = counts.get((request.path, request.end), 0) + 1
        return fault if seen <= 2 else None

    server.fault = twice_for_each_range
    streamconv.convert(server.source, out)
    assert contents(out) == wanted


def test_a_retry_goes_on_from_the_same_offset(server):
    file = storage.open_file(server.source)
    server.requests.clear()
    server.fault = lambda _: "short range" if len(server.requests) % 2 else 503
    assert file.read(5100, 2500) == server.files["streaming_params"][5100:7600]
    assert [request.start for request in server.requests] == [5100, 6100, 6100, 7100, 7100]


def test_a_silent_server_is_retried(server, out, wanted, monkeypatch):
    monkeypatch.setattr(web, "SILENCE_SECONDS", 0.5)
    count = itertools.count()
    server.fault = lambda request: "hang" if is_weights(request) and next(count) == 0 else None
    streamconv.convert(server.source, out)
    assert contents(out) == wanted
    ranges = [request[:3] for request in server.requests if is_weights(request)]
    assert len(ranges) > len(set(ranges))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (401, "needs valid credentials (HTTP 401)"),
        (403, "forbidden (HTTP 403)"),
        (404, "does not exist (HTTP 404)"),
        (400, "failed (HTTP 400)"),
        ("ignore range", "ignores Range"),
    ],
)
def test_lasting_faults_have_their_own_messages(cli, server, out, fault, message):
    server.fault = lambda _: fault
    outcome = cli("convert", server.source.replace("//", "//user:SECRET@"), out)
    outcome.refused(message, "streaming_params")
    assert "SECRET" not in outcome.err
    assert len(server.requests) < 15
    assert not out.exists()


def test_nobody_listening(cli, server):
    cli("inspect", f"http://127.0.0.1:{free_ports(1)[0]}/x").refused("keeps failing")


def test_a_login_page_is_named(cli, server, out):
    server.files["streaming_params"], server.fault = b"<html>" + bytes(9000), lambda _: "ignore range"
    cli("convert", server.source, out).refused("HTML")


@pytest.mark.parametrize("change", [lambda data: data[:-1] + b"x", lambda data: data[:-1]])
def test_a_changed_object(server, out, change):
    def rewrite(_):
        server.files["streaming_params"] = change(server.files["streaming_params"])

    with pytest.raises(streamconv.SourceChangedError):
        streamconv.convert(server.source, out, on_start=rewrite)
    assert not out.exists()


def test_without_versions_shards_are_kept_only_if_they_match(server, out):
    server.fault = lambda _: "no etag"

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamconv.convert(server.source, out, on_progress=interrupt)
    server.files["streaming_params"] = server.files["streaming_params"].replace(b"\x80\x3c", b"\x81\x3c")
    result = streamconv.convert(server.source, out)
    assert "cannot be noticed" in result.notes[0]
    assert any("discarded" in note for note in result.notes)
    streamconv.verify(server.source, out)


@pytest.mark.parametrize("status", [404, 403, 500])
def test_only_metadata_that_is_known_to_be_missing_is_missing(cli, server, out, status):
    server.fault = lambda request: status if "metadata" in request.path else None
    outcome = cli("convert", server.source, out, *FLAGS)
    if status == 404:
        assert outcome.code == 0
    else:
        outcome.refused("metadata.pkl", f"HTTP {status}", "--no-metadata")


def test_signatures_reach_the_server_untouched_and_nothing_else(cli, server, out):
    tokenizer = f"{server.url}/tokenizer.model{SECRET}"
    outcomes = [
        cli("convert", server.source, out, "--tokenizer", tokenizer, "--json"),
        cli("inspect", server.source, "--metadata", f"{server.url}/metadata.pkl{SECRET}", "--json"),
        cli("inspect", server.source, "--config", tokenizer, "--json"),
        cli("inspect", f"{server.url}/with space{SECRET}"),
        cli("inspect", server.source, server.source),
        cli("inspect", server.source, "--dtype", server.source),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 0, 1, 1, 2, 2]
    assert "SECRET" not in repr(outcomes) + repr(contents(out))
    assert all(request.path.endswith(SECRET) for request in server.requests)


def test_ctrl_c_does_not_wait_for_a_silent_server(server, out):
    reached, release = threading.Event(), threading.Event()
    server.fault = lambda request: (reached.set(), release.wait(60), None)[2] if is_weights(request) else None
    with subprocess.Popen(
        [*COMMAND, "convert", server.source, out, "--quiet"], stderr=subprocess.PIPE
    ) as process:
        assert reached.wait(60)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=25)[1]
    release.set()
    assert (process.returncode, said.count(b"\n")) == (130, 1)
    assert not out.exists()  # It had time to tidy up.


@pytest.mark.parametrize(("url", "extra"), [("https", "http"), ("gs", "gcs"), ("s3", "s3"), ("hf", "hub")])
def test_a_missing_extra_is_named(cli, monkeypatch, url, extra):
    for module in ("web", "gcs", "s3", "hub_cache"):
        monkeypatch.delitem(sys.modules, f"streamconv.storage.remote.{module}", raising=False)
    for client in ("requests", "google.cloud.storage", "boto3", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, client, None)
    cli("inspect", f"{url}://127.0.0.1/x").refused(f"pip install '.[{extra}]'", code=2)


@pytest.mark.parametrize(
    ("fault", "message"), [(503, "keeps failing (HTTP 503)"), (404, "now gets HTTP 404")]
)
def test_retries_are_bounded_and_the_next_run_resumes_under_a_new_signature(
    cli, server, out, wanted, fault, message
):
    def last_layer_fails(request):
        if is_weights(request) and len(list(out.glob(".*/*/*.ready"))) >= 1:
            return fault
        return None

    server.fault = last_layer_fails
    outcome = cli("convert", server.source, out, "--json")
    outcome.refused(message, "Run the same command again")
    assert json.loads(outcome.out)["error"]["retry"] is True
    assert "SECRET" not in outcome.err + outcome.out + repr(contents(out))
    server.fault = lambda _: None
    assert streamconv.convert(f"{server.url}/streaming_params?new", out).resumed_shards >= 1
    assert contents(out) == wanted


@pytest.mark.parametrize("fault", [404, "weak etag"])
def test_a_stray_404_or_a_weak_etag_costs_nothing(server, out, wanted, fault):
    count = itertools.count()

    def now_and_then(_):
        server.fault = lambda _: fault if next(count) % 5 == 2 else None

    streamconv.convert(server.source, out, on_start=now_and_then)
    assert contents(out) == wanted


@pytest.mark.parametrize("password", ["SEC/RET", "12/SECRET", "SEC?RET#", "SEC@RET/", "SEC RET"])
def test_a_password_with_any_character_is_never_printed(cli, server, password):
    # Read as host and port, the second would point elsewhere, so it goes where no request is made.
    url = f"{server.url}/absent".replace("//", f"//user:{password}@")
    outcome = cli("inspect", DATA / "sample", "--dtype", url) if password[0] == "1" else cli("inspect", url)
    assert "SEC" not in outcome.err
    assert "127.0.0.1" in outcome.err


def test_a_signed_tokenizer_json_needs_no_neighbours(server, out):
    server.files["tokenizer.json"] = (CASES / "pad_token/tokenizer.json").read_bytes()
    server.fault = lambda request: None if "tokenizer.json" in request.path else 403
    streamconv.convert(DATA / "gqa", out, tokenizer=f"{server.url}/tokenizer.json{SECRET}")
    assert (out / "tokenizer.json").read_bytes() == server.files["tokenizer.json"]


def test_an_expired_signature_is_named(cli, server):
    server.fault = lambda _: "expired"
    cli("inspect", server.source).refused("have expired")


def test_layers_stacked_on_axis_1_are_fetched_once_in_long_ranges(server, tmp_path, out):
    params = random_params(hidden=512, ffn=2500, layers=4, head_dim=128)
    content = server.files["model"] = save(tmp_path / "model", stacked(params, 1)).read_bytes()
    for command in (streamconv.convert, streamconv.verify):
        server.requests.clear()
        command(f"{server.url}/model", out, settings=SETTINGS, no_metadata=True)
        assert 1 <= sum(request.end - request.start for request in server.requests) / len(content) < 1.05
        assert len(server.requests) < 100
    assert_same_tensors(load_tensors(out), naive_conversion(params, 128))


def test_a_web_folder_goes_back_to_easylm(server, out):
    server.files = contents(DATA / "reverse_gqa/hf")
    assert streamconv.inspect(f"{server.url}/").problem is None
    streamconv.to_easylm(f"{server.url}/", out)
    assert out.read_bytes() == (DATA / "reverse_gqa/model.easylm").read_bytes()


@pytest.mark.parametrize("read_memory", [0, RemoteFile.read_memory])
def test_a_small_budget_gets_fewer_connections_and_pays_for_each(read_memory):
    shards, counts = model(REAL_WIDTHS["LLaMA 65B"], DType.BF16, DType.BF16, read_memory=read_memory), []
    write_memory = UPLOADS_AT_ONCE * CONNECTION_MEMORY
    for extra in range(0, 700 * MIB, 7 * MIB):
        schedule = make_schedule(shards, budget := Above(extra), write_memory, 1, True)
        lanes, uploads = schedule.lanes, upload_connections(schedule, write_memory, UPLOADS_AT_ONCE)
        ranges = (
            min(max((lanes.strip_bytes - READ_MARGIN) // RANGE_BYTES, 1), MOST_RANGES) if read_memory else 0
        )
        buffers = lanes.count * (lanes.strip_bytes + lanes.block_bytes + lanes.tile_bytes) + lanes.spare_bytes
        assert read_memory + (lanes.count * ranges + uploads) * CONNECTION_MEMORY + buffers <= budget.allowed
        counts.append((uploads, lanes.count * ranges))
    assert counts[0][1] == bool(read_memory)
    assert counts[-1][0] == MOST_CONNECTIONS
    assert counts[-1][1] >= 24 * bool(read_memory)


def test_a_long_request_that_then_fails_once_is_retried(server, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.2)
    server.fault = lambda _: (time.sleep(0.3) or 500) if len(server.requests) == 1 else None
    assert storage.open_file(server.source).size == len(server.files["streaming_params"])


DATE, SECONDS = "Thu, 01 Jan 2026 00:00:00 GMT", 1767225600
ETAGS_OF_DATE_AND_SIZE = {
    "nginx": lambda size: f"{SECONDS:x}-{size:x}",
    "Apache": lambda size: f"{size:x}-{SECONDS * 10**6:x}",
    "Starlette": lambda size: hashlib.md5(f"{float(SECONDS)}-{size}".encode()).hexdigest(),
}


@pytest.mark.parametrize("kind", ETAGS_OF_DATE_AND_SIZE)
def test_an_etag_of_date_and_size_proves_nothing(out, kind):
    files = contents(DATA / "gqa")
    etag = ETAGS_OF_DATE_AND_SIZE[kind](len(files["streaming_params"]))

    class Dated(Handler):
        def _reply(self, status, body=b"", headers=(), length=None):
            super()._reply(status, body, dict(headers) | {"ETag": f'"{etag}"', "Last-Modified": DATE}, length)

    with faulty_server(files, Dated) as server:
        streamconv.convert(f"{server.url}/streaming_params", out)
        assert streamconv.convert(f"{server.url}/streaming_params", out).already_done
        files["streaming_params"] = files["streaming_params"][:-2] + b"\x01\x3c"
        with pytest.raises(streamconv.InputError, match="already holds another model"):
            streamconv.convert(f"{server.url}/streaming_params", out)


def test_chunks_are_fetched_ahead_of_the_lanes_and_only_once(server, tmp_path, out):
    params = random_params(vocab=9000, hidden=512, ffn=2500, layers=2, head_dim=128)
    content = server.files["model"] = save(tmp_path / "model", params).read_bytes()
    met, seen = threading.Barrier(8), itertools.count()  # More than any one tensor has chunks.
    server.fault = lambda asked: asked.end - asked.start > MIB and next(seen) < 8 and met.wait(20) and None
    streamconv.convert(f"{server.url}/model", out, settings=SETTINGS, no_metadata=True)
    assert not met.broken
    assert 1 <= sum(request.end - request.start for request in server.requests) / len(content) < 1.01
    assert_same_tensors(load_tensors(out), naive_conversion(params, 128))


def test_reads_from_s3_are_pinned_to_one_version():
    with mock_s3() as s3, client_settings(s3_environment(s3.url)):
        s3.files["bucket/file"] = b"a" * 9000
        file = storage.open_file("s3://bucket/file")
        assert file.read(5000, 3) == b"aaa"
        s3.files["bucket/file"] = b"b" * 9000
        with pytest.raises(streamconv.SourceChangedError):
            file.read(5000, 3)
