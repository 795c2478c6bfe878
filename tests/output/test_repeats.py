"""A repeated conversion leaves weights unread only on proof, and otherwise compares all of them."""

import errno
import hashlib
import os
import shutil

import numpy as np
import pytest

import streamconv
from streamconv import InputError
from streamconv.engine import plan
from streamconv.storage.local_file import LocalFile
from streamconv.storage.local_folder import LocalFolder
from tests.support import DATA, config_of, contents, fill
from tests.support.checkpoints import SETTINGS, flip_bit, random_params, save, save_metadata
from tests.support.faulty_server import Handler, faulty_server
from tests.support.meta import random_model, write_meta
from tests.support.states import without_proof

# Each matrix is over 1 MiB, and the smallest of them are not adapted, so no sample finds a change.
WIDE = {"hidden": 768, "ffn": 700, "layers": 2, "heads": 4, "kv": 4, "head_dim": 192}
GQA = DATA / "gqa"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base") / "base", random_params(**WIDE))


def save_adapter(run, alpha=8, last_seed=0):
    """`last_seed` decides the last layer's wo alone."""
    factors = {}
    for layer in range(2):
        for name in ("wq", "wk", "wv", "wo"):
            rng = np.random.default_rng(last_seed if (layer, name) == (1, "wo") else 7)
            for factor, shape in {"lora_A": (768, 2), "lora_B": (2, 768)}.items():
                values = rng.standard_normal(shape, np.float32) * 0.05
                factors[f"transformer/h/{layer}/attention/{name}/{factor}"] = values
    save(run / "checkpoint_7/streaming_params", factors)
    save_metadata(run / "checkpoint_7", lora_alpha=alpha, **SETTINGS)
    return run


@pytest.fixture
def run(tmp_path, base, out):
    """A LoRA run whose one step has been converted to `out`."""
    folder = save_adapter(tmp_path / "run")
    streamconv.convert(folder, out, base=base, step="all")
    return folder


@pytest.fixture
def bytes_read(monkeypatch):
    """Call it for the bytes that were read from local files since the last call."""
    lengths, read_span = [], LocalFile.read_span

    def counted(file, offset, length, buffer):
        lengths.append(length)
        return read_span(file, offset, length, buffer)

    def since_last_call():
        total = sum(lengths)
        lengths.clear()
        return total

    monkeypatch.setattr(LocalFile, "read_span", counted)
    return since_last_call


def test_a_step_saved_anew_is_whole_after_a_kill_as_publishing_starts(run, base, out, tmp_path):
    save_adapter(run, last_seed=1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalFolder, "remove", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        streamconv.convert(run, out, base=base, step="all", overwrite=True)
    streamconv.convert(run, out, base=base, step="all", overwrite=True)
    streamconv.convert(run, tmp_path / "fresh", base=base, step="all")
    assert contents(out) == contents(tmp_path / "fresh")


CHANGES = {
    "lora_alpha": lambda run, _: save_metadata(run / "checkpoint_7", lora_alpha=16, **SETTINGS),
    "one matrix": lambda run, _: save_adapter(run, last_seed=1),
    "one bit of the output": lambda _, out: flip_bit(
        out / "step-7", "model.layers.1.self_attn.v_proj.weight", (767, 767)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_taken_for_done(run, base, out, change):
    CHANGES[change](run, out)
    with pytest.raises(InputError, match="already holds another model"):
        streamconv.convert(run, out, base=base, step="all")
    assert not streamconv.convert(run, out, base=base, step="all", overwrite=True).steps[7].already_done
    streamconv.verify(run, out, base=base, step="all")


def test_unchanged_steps_are_hardly_read(run, base, out, bytes_read):
    assert streamconv.convert(run, out, base=base, step="all").steps[7].already_done
    assert bytes_read() < base.stat().st_size / 3  # The checks of the source read some of it.
    assert streamconv.convert(run, out / "step-7", base=base).already_done
    assert bytes_read() < base.stat().st_size / 3


@pytest.mark.parametrize("touched", ["run/checkpoint_7/streaming_params", "out/step-7/model-00002*"])
def test_after_a_touch_everything_is_compared_once(run, base, out, tmp_path, bytes_read, touched):
    next(tmp_path.glob(touched)).chmod(0o600)
    everything = base.stat().st_size + sum(path.stat().st_size for path in out.glob("*/*.safetensors"))
    for at_least, at_most in ((0.99, 1.2), (0, 0.15)):
        assert streamconv.convert(run, out, base=base, step="all").steps[7].already_done
        assert at_least < bytes_read() / everything < at_most


def test_overwrite_repairs_a_shard_that_went_bad_without_a_new_version(out, monkeypatch):
    monkeypatch.setattr(LocalFile, "current_version", lambda file: file.version)
    monkeypatch.setattr(LocalFile, "version", property(lambda _: "the same", lambda *_: None))
    streamconv.convert(GQA, out)
    wanted = contents(out)
    flip_bit(out, "model.layers.1.self_attn.v_proj.weight", (3, 3))
    assert streamconv.convert(GQA, out).already_done
    assert streamconv.convert(GQA, out, overwrite=True).resumed_shards == 3
    assert contents(out) == wanted


@pytest.mark.parametrize("command", [streamconv.convert, streamconv.to_easylm])
def test_overwrite_hardly_reads_another_model_of_the_same_shapes(base, tmp_path, out, bytes_read, command):
    other = save(tmp_path / "other", random_params(**WIDE, seed=5))
    command(base, out, settings=SETTINGS)
    bytes_read()
    command(other, tmp_path / "fresh", settings=SETTINGS)
    into_nothing = bytes_read()
    command(other, out, settings=SETTINGS, overwrite=True)
    assert bytes_read() - into_nothing < base.stat().st_size / 50
    streamconv.verify(other, out, settings=SETTINGS)


def test_overwrite_keeps_right_shards_of_a_merge_and_shows_progress_while_it_compares(run, base, out):
    flip_bit(out / "step-7", "model.layers.1.self_attn.o_proj.weight", (767, 767))
    events = []
    result = streamconv.convert(
        run / "checkpoint_7",
        out / "step-7",
        base=base,
        overwrite=True,
        on_start=lambda _: events.append("start"),
        on_progress=lambda done, total: events.append(done / total),
    )
    while_comparing = events[: events.index("start")]
    assert (while_comparing[0], while_comparing[-1], result.resumed_shards) == (0, 1, 2)
    streamconv.verify(run, out, base=base, step="all")


def test_overwrite_keeps_a_checkpoint_that_is_right_and_repairs_one_that_is_not(base, out, monkeypatch):
    monkeypatch.setattr(plan, "LEAST_PART_BYTES", 2**20)
    streamconv.to_easylm(base, out, settings=SETTINGS)
    wanted = out.read_bytes()
    assert streamconv.to_easylm(base, out, settings=SETTINGS, overwrite=True).already_done
    out.write_bytes(wanted[:-1] + bytes([wanted[-1] ^ 1]))
    streamconv.to_easylm(base, out, settings=SETTINGS, overwrite=True)
    assert out.read_bytes() == wanted


def test_a_disk_without_extended_attributes_keeps_the_proof_in_a_file(tmp_path, out, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    streamconv.convert(GQA, tmp_path / "fresh")
    monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    streamconv.convert(GQA, out)
    assert without_proof(contents(out)) == without_proof(contents(tmp_path / "fresh")) != contents(out)
    monkeypatch.setattr("streamconv.output.comparing.differences", None)
    assert streamconv.convert(GQA, out).already_done


class DatesOnly(Handler):
    def _reply(self, status, body=b"", headers=(), length=None):
        headers = {name: value for name, value in dict(headers).items() if name != "ETag"}
        super()._reply(status, body, headers | {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}, length)


@pytest.mark.parametrize("handler", [Handler, DatesOnly])
def test_a_web_server_without_etags_proves_nothing(out, handler):
    files = contents(GQA)
    with faulty_server(files, handler) as server:
        server.fault = lambda request: None if request.path.endswith(".json") else "no etag"
        streamconv.convert(f"{server.url}/streaming_params", out)
        files["streaming_params"] = files["streaming_params"][:-2] + b"\x01\x3c"
        with pytest.raises(InputError, match="already holds another model"):
            streamconv.convert(f"{server.url}/streaming_params", out)


def test_a_web_server_with_etags_does_even_for_a_model_in_parts(tmp_path, out, monkeypatch):
    with faulty_server(contents(write_meta(tmp_path / "meta", *random_model(), count=2))) as server:
        streamconv.convert(f"{server.url}/", out)
        monkeypatch.setattr("streamconv.output.comparing.differences", None)
        assert streamconv.convert(f"{server.url}/", out).already_done


class ChecksumEtags(Handler):
    """As S3 and GCS make them."""

    def _serve(self, content, start, end, fault, etag=None):
        super()._serve(content, start, end, fault, f'"{hashlib.md5(bytes(content or 0)).hexdigest()}"')


def test_a_bucket_s_url_may_be_signed_anew(out, monkeypatch):
    with faulty_server(contents(GQA), ChecksumEtags) as server:
        streamconv.convert(f"{server.url}/streaming_params?signature=1", out)
        monkeypatch.setattr("streamconv.output.comparing.differences", None)
        assert streamconv.convert(f"{server.url}/streaming_params?signature=2", out).already_done


def test_a_template_of_the_last_conversion_does_not_outlive_it(tmp_path, out):
    """transformers would prefer that file to the template in the config."""
    sample, tokenizer = DATA / "sample", tmp_path / "tokenizer"
    fill(tokenizer, {"tokenizer.model": (sample / "tokenizer.model").read_bytes()})
    streamconv.convert(sample, tmp_path / "fresh", tokenizer=tokenizer)
    template = tokenizer / "chat_template.jinja"
    template.write_text("{% for message in messages %}{{ message.content + eos_token }}{% endfor %}")
    streamconv.convert(sample, out, tokenizer=tokenizer)
    template.unlink()
    streamconv.convert(sample, out, tokenizer=tokenizer, overwrite=True)
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_tokenizer_that_is_added_later_gets_into_the_record(tmp_path, out):
    sample = DATA / "sample"
    streamconv.convert(sample, out)
    assert streamconv.convert(sample, out, tokenizer=sample).resumed_shards == 4
    streamconv.convert(sample, tmp_path / "at once", tokenizer=sample)
    assert contents(out) == contents(tmp_path / "at once")


def test_a_record_that_no_longer_says_the_same_is_rewritten_if_nothing_else_is_lost(run_folder, out):
    streamconv.convert(run_folder, out)
    renamed = shutil.move(run_folder / "streaming_params", run_folder / "streaming_params_2")
    assert streamconv.convert(renamed, out).resumed_shards == 4
    assert config_of(out, "streamconv.json")["source"]["name"] == "streaming_params_2"


def test_the_record_beside_a_checkpoint_is_replaced_with_it(tmp_path):
    folder, renamed = DATA / "reverse_gqa/hf", tmp_path / "renamed"
    streamconv.to_easylm(folder, tmp_path / "replaced/model")
    shutil.copytree(folder, renamed)
    streamconv.to_easylm(renamed, tmp_path / "replaced/model", dtype="fp16", overwrite=True)
    streamconv.to_easylm(renamed, tmp_path / "fresh/model", dtype="fp16")
    assert contents(tmp_path / "replaced") == contents(tmp_path / "fresh")
    assert b"renamed" in (tmp_path / "replaced/model.json").read_bytes()


def test_a_finished_step_that_is_write_protected_counts_as_done(cli, run_folder, out, monkeypatch):
    streamconv.convert(run_folder, out, step="all")
    mkdir = os.mkdir

    def protected(path, *args):  # Permissions would not stop root.
        if "step-2" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        mkdir(path, *args)

    monkeypatch.setattr(os, "mkdir", protected)
    assert streamconv.convert(run_folder, out, step="all").steps[2].already_done
    cli("convert", run_folder, out, "--step=all", "--set=top_k=3", "--overwrite").refused("Permission denied")
