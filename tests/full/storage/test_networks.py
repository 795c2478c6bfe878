"""TLS and proxies, for each of the three libraries that make our requests."""

import contextlib
import subprocess
from itertools import product

import pytest

import streamconv
from streamconv.storage import open_file, open_writable_folder
from streamconv.storage.remote import retries
from streamconv.storage.remote.certificates import VARIABLES
from tests.support import servers
from tests.support.buckets import client_settings, mock_gcs, mock_google_login, mock_s3
from tests.support.faulty_server import Handler, LoginProxy, faulty_server, first, new_certificate

CONTENT = bytes(range(256)) * 4000
PLACES = ["web", "s3", "gs", "gs with a token"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in (*VARIABLES, "AWS_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0001)


@contextlib.contextmanager
def serving(place, certificate):
    """Yields the server, whose `file` is the URL of CONTENT."""
    with contextlib.ExitStack() as stack:
        mocks = {"s3": mock_s3(certificate), "web": faulty_server({}, Handler, certificate)}
        server = stack.enter_context(mocks.get(place, mock_gcs(certificate)))
        settings = servers.s3_environment(server.url) | servers.gcs_environment(server.url)
        stack.enter_context(client_settings(settings))
        if place == "gs with a token":
            stack.enter_context(mock_google_login(certificate))
        server.files["bucket/file"] = CONTENT
        server.file = f"{server.url}/bucket/file" if place == "web" else f"{place[:2]}://bucket/file"
        yield server


@pytest.fixture
def no_retries(monkeypatch):
    def fail(*_):
        raise AssertionError("it was about to be retried")

    monkeypatch.setattr(retries, "pause_asked_for", fail)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_each_variable_for_a_bundle_serves_tokens_and_data(certificate, monkeypatch, place, variable):
    monkeypatch.setenv(variable, str(certificate))
    with serving(place, certificate) as server:
        assert open_file(server.file).read(0, len(CONTENT)) == CONTENT


@pytest.mark.parametrize("place", ["web", "gs with a token"])
@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"])
def test_a_folder_of_certificates(certificate, tmp_path, monkeypatch, place, variable):
    digest = subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", certificate], text=True)
    (tmp_path / f"{digest.strip()}.0").symlink_to(certificate)
    monkeypatch.setenv(variable, str(tmp_path))
    with serving(place, certificate) as server:
        assert open_file(server.file).size == len(CONTENT)


def test_the_bundle_of_aws_comes_first_on_s3(certificate, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("SSL_CERT_FILE", str(new_certificate(tmp_path)))
    with serving("s3", certificate) as server:
        assert open_file(server.file).size == len(CONTENT)


@pytest.mark.parametrize("place", PLACES)
def test_a_certificate_that_is_not_trusted_is_named_at_once(certificate, cli, no_retries, place):
    with serving(place, certificate) as server:
        cli("inspect", server.file).refused("is not trusted (self", "REQUESTS_CA_BUNDLE")
    assert not server.requests


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("content", [None, "no certificate"])
def test_a_bundle_that_cannot_be_read_is_named_at_once(
    certificate, cli, tmp_path, monkeypatch, no_retries, place, content
):
    if content:
        (tmp_path / "bundle").write_text(content)
    monkeypatch.setenv("CURL_CA_BUNDLE", str(tmp_path / "bundle"))
    with serving(place, certificate) as server:
        cli("inspect", server.file).refused("CURL_CA_BUNDLE names", "no certificate can be read")


@pytest.mark.parametrize(("place", "uses_tls"), [*product(PLACES, [True]), *product(PLACES[:3], [False])])
def test_a_proxy_that_wants_a_login_is_named_at_once(
    certificate, cli, monkeypatch, no_retries, place, uses_tls
):
    with faulty_server({}, LoginProxy) as proxy, serving(place, uses_tls and certificate) as server:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url.replace("//", "//me:SECRET@"))
        outcome = cli("inspect", server.file)
    outcome.refused("proxy", "HTTP 407", "HTTPS_PROXY")
    assert "SECRET" not in outcome.err


@pytest.mark.parametrize("place", PLACES[:3])
@pytest.mark.parametrize("fault", ["bad record", "bad record halfway"])
def test_a_download_survives_a_damaged_tls_record(certificate, monkeypatch, place, fault):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving(place, certificate) as server:
        file = open_file(server.file)
        server.requests.clear()
        server.fault = first(2, lambda _: True, fault)
        assert (file.read(0, len(CONTENT)), len(server.requests)) == (CONTENT, 3)


@pytest.mark.parametrize("place", ["s3", "gs"])
def test_an_upload_survives_a_damaged_tls_record(certificate, monkeypatch, place):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving(place, certificate) as server:
        server.fault = first(2, lambda request: request.method == "PUT", "bad record")
        open_writable_folder(f"{place}://bucket/x").write("file", CONTENT)
    assert server.files["bucket/x/file"] == CONTENT


def test_a_token_request_survives_a_damaged_tls_record(certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving("gs", certificate) as server, mock_google_login(certificate) as tokens:
        tokens.fault = first(2, lambda _: True, "bad record")
        assert (open_file(server.file).size, len(tokens.requests)) == (len(CONTENT), 3)


def test_tls_that_never_works_is_given_up_on(certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving("web", certificate) as server, pytest.raises(streamconv.StorageError, match="keeps failing"):
        server.fault = lambda _: "bad record"
        open_file(server.file)
