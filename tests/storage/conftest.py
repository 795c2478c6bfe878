import pytest
from huggingface_hub import constants
from huggingface_hub.utils import disable_progress_bars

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
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.0002)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    disable_progress_bars()  # As the command line does, before the library is imported.

    def command(*args, token=TOKEN):
        monkeypatch.setenv("HF_TOKEN", token)
        return cli(*args)

    return command
