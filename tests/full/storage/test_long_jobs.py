"""What a job of many hours meets on GCS: the token service's outages, stray refusals, and lost uploads."""

import itertools

import pytest

import streamconv
from streamconv.storage import open_file, open_writable_folder
from streamconv.storage.remote import retries
from tests.support import DATA, servers
from tests.support.buckets import client_settings, mock_gcs, mock_google_login
from tests.support.faulty_server import first

OUTPUT = "gs://bucket/hf"
REJECTED = (401, "", "Invalid Credentials")


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0001)
    with mock_gcs() as server, client_settings(servers.gcs_environment(server.url)):
        server.files["bucket/file"] = b"content"
        yield server


@pytest.fixture
def tokens(gcs):
    with mock_google_login() as server:
        yield server


def is_any(_):
    return True


def test_the_pauses_outlast_those_of_googles_client(gcs, cli, monkeypatch):
    from google.cloud.storage.retry import DEFAULT_RETRY

    pauses = []

    async def note_pause(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.5)
    monkeypatch.setattr(retries.random, "uniform", min)
    monkeypatch.setattr(retries.asyncio, "sleep", note_pause)
    gcs.fault = lambda _: 503
    cli("inspect", "gs://bucket/file").refused("keeps failing (HTTP 503)")
    assert sum(pauses) > DEFAULT_RETRY.timeout


# google-auth itself tries three times at a 503, and once at a 502.
@pytest.mark.parametrize(("count", "fault"), [(4, (503, "backend")), (5, (502, "gateway"))])
def test_an_outage_of_the_token_service_in_the_middle_of_a_job(gcs, tokens, count, fault):
    def token_expires(_):
        gcs.rejected_tokens.add("token-1")
        tokens.fault = first(count, is_any, fault)

    streamconv.convert(DATA / "gqa", OUTPUT, on_start=token_expires)
    streamconv.verify(DATA / "gqa", OUTPUT)
    assert len(tokens.requests) >= count + 2


def test_a_lasting_outage_is_not_called_an_expired_login(gcs, tokens, cli):
    tokens.fault = lambda _: (502, "gateway")
    outcome = cli("inspect", "gs://bucket/file", "--json")
    outcome.refused("keeps failing", "token service")
    assert '"retry": true' in outcome.out


@pytest.mark.parametrize("fault", [(400, "invalid_grant"), (401, "invalid_client")])
def test_a_revoked_login_is_named_at_once(gcs, tokens, cli, fault):
    tokens.fault = lambda _: fault
    cli("inspect", "gs://bucket/file").refused("have expired")
    assert len(tokens.requests) <= 2


def test_every_request_may_get_a_lone_401(gcs, tokens):
    seen = set()

    def once_for_each(request):
        kind = request.method, request.path.partition("&upload_id")[0]
        is_new = kind not in seen
        seen.add(kind)
        return is_new and REJECTED

    gcs.fault = once_for_each
    streamconv.convert(DATA / "gqa", OUTPUT)
    streamconv.verify(DATA / "gqa", OUTPUT)
    assert {method for method, _ in seen} == {"GET", "POST", "PUT", "DELETE"}


def test_a_token_is_kept_until_the_service_rejects_it(gcs, tokens):
    file = open_file("gs://bucket/file")
    assert (file.read_whole(100, "text"), len(tokens.requests)) == (b"content", 1)
    gcs.rejected_tokens.add("token-1")
    assert (file.read_whole(100, "text"), len(tokens.requests)) == (b"content", 2)


def test_a_lasting_401_asks_for_credentials(gcs, tokens, cli):
    gcs.fault = lambda _: REJECTED
    cli("inspect", "gs://bucket/file").refused("needs valid credentials")


def test_without_a_login_a_401_is_final(gcs):
    gcs.fault = lambda _: REJECTED
    with pytest.raises(streamconv.StorageError, match="needs valid credentials"):
        open_file("gs://bucket/file")
    assert len(gcs.requests) == 1


@pytest.mark.parametrize("status", [404, 410])
def test_an_upload_that_the_service_has_lost_starts_again(gcs, status):
    lost, count = set(), itertools.count()

    def lose_two(request):
        if request.method == "PUT" and next(count) < 2:
            lost.add(request.path)
        return request.path in lost and status

    gcs.fault = lose_two
    open_writable_folder("gs://bucket/x").write("file", b"new")
    assert (gcs.files["bucket/x/file"], len(lost)) == (b"new", 2)
