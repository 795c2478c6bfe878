"""What each client's failures with TLS and proxies are turned into."""

import contextlib
from itertools import product

import pytest

import streamconv
from streamconv.storage import open_file
from streamconv.storage.remote import retries
from tests.support import servers
from tests.support.buckets import client_settings, mock_s3
from tests.support.faulty_server import Handler, LoginProxy, faulty_server, first, new_certificate
from tests.support.gcs import mock_gcs

CONTENT = bytes(range(256)) * 4000
PLACES = ["web", "s3", "gs"]
VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in (*VARIABLES, "AWS_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0001)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


@contextlib.contextmanager
def serving(place, certificate):
    """Yields the server, whose `file` is the URL of CONTENT."""
    with contextlib.ExitStack() as stack:
        mocks = {"s3": mock_s3(certificate), "web": faulty_server({}, Handler, certificate)}
        server = stack.enter_context(mocks.get(place, mock_gcs(certificate)))
        settings = servers.s3_environment(server.url) | servers.gcs_environment(server.url)
        stack.enter_context(client_settings(settings))
        server.files["bucket/file"] = CONTENT
        server.file = f"{server.url}/bucket/file" if place == "web" else f"{place[:2]}://bucket/file"
        yield server


def test_tls_that_never_works_is_given_up_on(certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving("web", certificate) as server, pytest.raises(streamconv.StorageError, match="keeps failing"):
        server.fault = lambda _: "bad record"
        open_file(server.file)


# Google's client tries these for two minutes by itself, and then raises what requests does on the web.
@pytest.mark.parametrize("place", ["web", "s3"])
def test_a_certificate_that_is_not_trusted_is_named_at_once(certificate, cli, place):
    with serving(place, certificate) as server:
        outcome = cli("inspect", server.file, "--json")
    outcome.refused("is not trusted", "REQUESTS_CA_BUNDLE")
    assert ('"retry": false' in outcome.out, server.requests) == (True, [])


@pytest.mark.parametrize(("place", "uses_tls"), [*product(["web", "s3"], [True]), *product(PLACES, [False])])
def test_a_proxy_that_wants_a_login_is_named_at_once(certificate, cli, monkeypatch, place, uses_tls):
    with faulty_server({}, LoginProxy) as proxy, serving(place, uses_tls and certificate) as server:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url.replace("//", "//me:SECRET@"))
        outcome = cli("inspect", server.file, "--json")
    outcome.refused("proxy", "HTTP 407", "HTTPS_PROXY")
    assert ("SECRET" in outcome.err, '"retry": false' in outcome.out) == (False, True)


@pytest.mark.parametrize("place", PLACES)
def test_a_download_goes_on_after_a_dropped_connection(certificate, monkeypatch, place):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving(place, certificate) as server:
        file = open_file(server.file)
        server.requests.clear()
        server.fault = first(2, lambda _: True, "drop")
        assert (file.read(0, len(CONTENT)), len(server.requests)) == (CONTENT, 3)
