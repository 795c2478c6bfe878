"""Repeats, replacing and adapters on mocks of S3 and GCS."""

# ruff: noqa: F811
import threading

import pytest

import streamconv
from streamconv import InputError, StorageError
from tests.full.storage.test_service_rules import is_copy, mocks, server, shown  # noqa: F401
from tests.output.test_adapter_folder import adapters, publish  # noqa: F401
from tests.output.test_small_changes import LONGER, SAMPLE, chat  # noqa: F401
from tests.output.test_tokenizer_beside import NEW, OLD, import_with
from tests.support import DATA, contents

GQA = DATA / "gqa"


@pytest.fixture(params=["s3://bucket", "gs://bucket"])
def url(request):
    return request.param


def shard_bytes_read(server):
    total = sum(asked.end - asked.start for asked in server.requests if "-of-" in asked.path)
    server.requests.clear()
    return total


def test_a_repeat_reads_shards_only_after_something_has_changed(server, url):
    def is_done(**options):
        return streamconv.convert(f"{url}/run", f"{url}/hf", step="all", **options).steps[2].already_done

    server.files |= {f"bucket/run/{name}": content for name, content in contents(GQA).items()}
    assert not is_done()
    shard_bytes_read(server)
    assert (is_done(), shard_bytes_read(server)) == (True, 0)

    del server.files["bucket/hf/step-2/.streamconv-proof"]
    assert (is_done(), shard_bytes_read(server) > 50_000) == (True, True)
    assert (is_done(), shard_bytes_read(server)) == (True, 0)

    for name in ("bucket/hf/step-2/model-00002-of-00004.safetensors", "bucket/run/streaming_params"):
        server.files[name] = server.files[name][:-2] + b"\x01\x3c"
        with pytest.raises(InputError, match="already holds another model"):
            is_done()
        assert (is_done(overwrite=True), is_done()) == (False, True)
        streamconv.verify(f"{url}/run", f"{url}/hf/step-2")


def test_between_the_old_model_and_the_new_shards_are_copied_together_and_nothing_is_tidied(server, url, out):
    streamconv.convert(GQA, f"{url}/hf", dtype="fp16")
    all_four, removed_meanwhile = threading.Barrier(4, timeout=20), []

    def watch(request):
        if is_copy(request) and request.path.partition("?")[0].endswith(
            (".safetensors", ".safetensors/compose")
        ):
            all_four.wait()
        if request.method == "DELETE" and "bucket/hf/model.safetensors.index.json" not in server.files:
            removed_meanwhile.append(request.path.partition("?")[0])

    server.fault = watch
    streamconv.convert(GQA, f"{url}/hf", overwrite=True)
    streamconv.convert(GQA, out)
    assert (shown(server), all_four.broken) == (contents(out), False)
    assert [path.endswith(".safetensors") for path in removed_meanwhile] == [True] * 4


def test_an_adapter_replaces_an_adapter(server, url, adapters):
    (old, _), (new, new_files) = adapters
    publish(old, f"{url}/adapter")
    publish(new, f"{url}/adapter", overwrite=True)
    assert shown(server) == new_files
    assert not publish(new, f"{url}/adapter").changed_output


def test_a_small_change_writes_no_shard(server, url, out, chat):
    streamconv.convert(SAMPLE, f"{url}/hf", tokenizer=SAMPLE)
    server.requests.clear()
    streamconv.convert(SAMPLE, f"{url}/hf", overwrite=True, **chat)
    assert not [
        request.path
        for request in server.requests
        if "-of-" in request.path and request.method not in ("GET", "HEAD")
    ]
    streamconv.convert(SAMPLE, out, **chat)
    assert shown(server) == contents(out)

    server.files["bucket/hf/config.json"] += b" "
    with pytest.raises(InputError, match=r"holds this model's weights.* config\.json\."):
        streamconv.convert(SAMPLE, f"{url}/hf", **chat)
    assert streamconv.convert(SAMPLE, f"{url}/hf", overwrite=True, **chat).resumed_shards == 4
    assert shown(server) == contents(out)


def test_the_files_beside_a_checkpoint_change_without_it(server, url, out):
    import_with(OLD, f"{url}/back")
    server.requests.clear()
    import_with(NEW, f"{url}/back", overwrite=True, **LONGER)
    assert not [request.path for request in server.requests if "part-0" in request.path]
    import_with(NEW, out, **LONGER)
    assert shown(server) == contents(out)


def test_uploaded_shards_are_published_by_the_next_command_without_being_read(server, url, out):
    server.fault = lambda request: is_copy(request) and (403, "AccessDenied", "")
    with pytest.raises(StorageError):
        streamconv.convert(GQA, f"{url}/hf")
    server.fault = lambda _: None
    server.requests.clear()
    assert (streamconv.convert(GQA, f"{url}/hf").resumed_shards, shard_bytes_read(server)) == (4, 0)
    streamconv.convert(GQA, out)
    assert shown(server) == contents(out)
