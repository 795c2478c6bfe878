import pytest
from huggingface_hub import constants

from streamconv.storage.remote import retries
from tests.support.hub import TOKEN


@pytest.fixture
def run(hub, cli, tmp_path, monkeypatch):
    """Runs a command against the mock of the Hub.

    The library has read its variables on being imported, so its constants are set instead.
    """
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0002)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def command(*args, token=TOKEN):
        monkeypatch.setenv("HF_TOKEN", token)
        return cli(*args)

    return command
