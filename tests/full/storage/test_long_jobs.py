"""Credentials: none at all, dead ones, and a service for them that is away during a long job."""

import json
from datetime import datetime

import pytest

import streamconv
from streamconv.storage import open_file
from streamconv.storage.remote import retries
from tests.support import DATA, servers
from tests.support.buckets import client_settings, mock_s3
from tests.support.faulty_server import faulty_server, first
from tests.support.gcs import mock_gcs, mock_google_login

OUTPUT = "gs://bucket/hf"


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0001)
    with mock_gcs() as server, client_settings(servers.gcs_environment(server.url)):
        server.files["bucket/file"] = b"content"
        yield server


@pytest.fixture
def tokens(gcs):
    with mock_google_login(gcs) as server:
        yield server


@pytest.fixture
def s3_without_keys(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0001)
    with (
        mock_s3() as server,
        client_settings(servers.s3_environment(server.url)),
        monkeypatch.context() as patch,
    ):
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        server.files["bucket/file"] = b"content"
        yield server


def is_any(_):
    return True


# google-auth itself tries three times at a 503, and once at a 502.
@pytest.mark.parametrize(("count", "fault"), [(4, (503, "backend")), (5, (502, "gateway"))])
def test_an_outage_of_the_token_service_in_the_middle_of_a_job(gcs, tokens, count, fault):
    def token_expires(_):
        tokens.login.expiry, tokens.fault = datetime(2000, 1, 1), first(count, is_any, fault)

    streamconv.convert(DATA / "gqa", OUTPUT, on_start=token_expires)
    streamconv.verify(DATA / "gqa", OUTPUT)
    assert len(tokens.requests) >= count + 2


def test_a_lasting_outage_is_not_called_an_expired_login(gcs, tokens, cli):
    tokens.fault = lambda _: (502, "gateway")
    outcome = cli("inspect", "gs://bucket/file", "--json")
    outcome.refused("keeps failing")
    assert ('"retry": true' in outcome.out, gcs.requests) == (True, [])


@pytest.mark.parametrize("fault", [(400, "invalid_grant"), (401, "invalid_client")])
def test_a_revoked_login_is_named_at_once(gcs, tokens, cli, fault):
    tokens.fault = lambda _: fault
    cli("inspect", "gs://bucket/file").refused("have expired")
    assert len(tokens.requests) <= 2


def test_without_credentials_gcs_is_read_anonymously_but_not_with_unreadable_ones(
    gcs, cli, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.delenv("STORAGE_EMULATOR_HOST")
        patch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        patch.setenv("API_ENDPOINT_OVERRIDE", gcs.url)
        patch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
        assert open_file("gs://bucket/file").read(0, 7) == b"content"
        gcs.fault = lambda _: 401
        cli("inspect", "gs://bucket/file").refused("HTTP 401", "anonymously")
        gcs.requests.clear()
        patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
        cli("inspect", "gs://bucket/file").refused("absent.json")
        assert gcs.requests == []


def test_without_credentials_s3_is_read_anonymously(s3_without_keys, cli):
    assert open_file("s3://bucket/file").read(0, 7) == b"content"
    assert "Authorization" not in repr(s3_without_keys.requests)
    s3_without_keys.fault = lambda _: (403, "AccessDenied", "Access Denied")
    cli("inspect", "s3://bucket/file").refused("HTTP 403", "anonymously", "AccessDenied")


def test_a_containers_credentials_that_are_away_are_waited_for(s3_without_keys, monkeypatch):
    keys = {"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t", "Expiration": "2100-01-01T00:00:00Z"}
    with faulty_server({"keys": json.dumps(keys).encode()}) as agent:
        agent.fault = first(4, is_any, 503)  # botocore gives up at the third.
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{agent.url}/keys")
        assert open_file("s3://bucket/file").size == 7
    assert all("Credential=role/" in request.headers["Authorization"] for request in s3_without_keys.requests)


def test_an_upload_that_the_service_has_lost_starts_again(gcs):
    gcs.fault = first(1, lambda request: request.method == "PUT", 410)
    streamconv.convert(DATA / "gqa", OUTPUT)
    streamconv.verify(DATA / "gqa", OUTPUT)
    assert sum(request.method == "PUT" for request in gcs.requests) == 4 + 1
