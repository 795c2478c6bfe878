"""Messages lose a URL's secrets, and nothing else."""

import pytest

from streamconv import StorageError


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://host/runs/model@v2/x", None),
        ("http://host:8080/runs/model@v2/x", None),
        ("http://[::1]:8080/runs/model@v2/x", None),
        ("hf://org/model@refs/pr/1", None),
        ("gs://bucket/10:30@night/x", None),
        ("https://token@host/model@v2", "https://host/model@v2"),
        ("https://user:secret@host/runs/model@v2/x", "https://host/runs/model@v2/x"),
        ("https://user:se%2Fcret@host:443/model@v2?signature=secret", "https://host:443/model@v2"),
        ("https://user:se/cret@host/x", "https://host/x"),
    ],
)
def test_a_url_in_a_message(url, shown):
    assert str(StorageError(f"{url} is gone")) == f"{shown or url} is gone"
