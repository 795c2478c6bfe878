"""Repeats, model cards and adapters on a mock of the Hub."""

# ruff: noqa: F811
import pytest

import streamconv
from streamconv import InputError
from tests.output.test_adapter_folder import adapters, publish  # noqa: F401
from tests.storage.conftest import run  # noqa: F401
from tests.storage.test_hub import URL, holding, model_in
from tests.support import DATA

GQA = DATA / "gqa"


def downloaded(hub):
    """The bytes of shards that were asked for since the last call."""
    total = sum(request.end - request.start for request in hub.cdn.requests)
    hub.cdn.requests.clear()
    return total


def test_a_repeat_downloads_shards_only_after_something_was_touched(hub, run, run_folder):
    def is_done(**options):
        return streamconv.convert(run_folder, URL, step="all", **options).steps[2].already_done

    assert not is_done()
    repository = hub.repositories["org/model"]
    commits, files = len(repository.commits), model_in(repository, "step-2")
    assert (is_done(), downloaded(hub)) == (True, 0)
    assert len(repository.commits) == commits

    (run_folder / "streaming_params").chmod(0o600)
    assert is_done()
    assert downloaded(hub) >= sum(len(files[name]) for name in files if name.endswith(".safetensors"))
    assert (is_done(), downloaded(hub), model_in(repository, "step-2")) == (True, 0, files)

    name = "model-00002-of-00004.safetensors"
    repository.commit("step-2", repository.files("step-2") | {name: files[name][:-1] + b"\x01"})
    with pytest.raises(InputError, match="already holds another model"):
        is_done()


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_card_is_rewritten_with_the_model_unless_it_was_edited(hub, run, is_edited):
    repository = holding(hub, {})
    streamconv.convert(DATA / "reward", URL)
    old = repository.files()["README.md"].replace(b"# A ", b"# Our " if is_edited else b"# A ")
    repository.commit("main", repository.files() | {"README.md": old})
    streamconv.convert(GQA, URL, settings={"rope_theta": 777}, overwrite=True)
    card = repository.files()["README.md"]
    assert (card == old, b"| `rope_theta` | `777" in card) == (is_edited, not is_edited)


def test_an_adapter_replaces_an_adapter_and_never_joins_a_model(hub, run, adapters):
    (old, _), (new, new_files) = adapters
    publish(old, URL)
    with pytest.raises(InputError, match="another adapter"):
        publish(new, URL)
    publish(new, URL, overwrite=True)
    repository = hub.repositories["org/model"]
    assert model_in(repository) == new_files
    assert b"library_name: peft" in repository.files()["README.md"]
    run("convert", GQA, URL, "--overwrite").refused("adapter_config.json")
    holding(hub, {"model.safetensors": b"theirs"})
    with pytest.raises(InputError, match="holds a model"):
        publish(new, URL, overwrite=True)
