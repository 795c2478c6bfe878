"""Our own parsers as functions of bytes, for the mutation tests and for the fuzzer.

Each returns whether it accepted the input. Any exception is a bug.
"""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

import streamconv
from streamconv import InputError
from streamconv.commands.run_folder import parse_metadata
from streamconv.formats.checkpoint import read_catalog
from streamconv.formats.json_file import parse_object
from streamconv.formats.safetensors_file import read_header
from streamconv.llama.claims import Claim
from streamconv.llama.resolve import Evidence, resolve_settings
from streamconv.llama.settings import check_config_file
from streamconv.llama.weights import match_weights
from streamconv.plan import make_plan
from streamconv.storage import File
from streamconv.tokenizer import from_spm
from streamconv.tokenizer.carried import carry_over
from streamconv.tokenizer.charsmap import read_charsmap
from streamconv.tokenizer.spm_model import load_processor, parse_spm_model
from tests.support import DATA


class MemoryFile(File):
    name = "file"

    def __init__(self, content):
        self._content, self.size = content, len(content)

    def read_rows(self, offset, stride, rows):
        for index, row in enumerate(rows):
            row[:] = np.frombuffer(self._content, np.uint8, len(row), offset + index * stride)

    def check_unchanged(self):
        pass

    def close(self):
        pass


def _accepts(parse):
    @functools.wraps(parse)
    def run(content):
        try:
            return parse(content) is not False
        except InputError:
            return False

    return run


def _plan(weights, **evidence):
    settings = resolve_settings(weights, Evidence(**evidence))
    return make_plan(weights, None, {key: setting.value for key, setting in settings.items()}, None, {})


@functools.cache
def _gqa_weights():
    return match_weights(read_catalog(MemoryFile((DATA / "gqa/streaming_params").read_bytes())).arrays, "gqa")


def checkpoint(content):
    file = MemoryFile(content)
    catalog = read_catalog(file)
    if catalog.damage:
        return False
    plan = _plan(match_weights(catalog.arrays, "file"), user=[Claim("--set", {"head_dim": 2})])
    return all(tensor.source.read(file, range(tensor.source.rows)).size for tensor in plan.tensors)


def metadata(content):
    return _plan(_gqa_weights(), metadata=parse_metadata(content, "metadata.pkl"))


def config(content):
    document = parse_object(content, "config.json")
    try:
        values = check_config_file(document)
    except ValueError:
        return False
    return _plan(_gqa_weights(), user=[Claim("--config", values)])


def safetensors(content):
    return read_header(MemoryFile(content))


def sentencepiece(content):
    model = parse_spm_model(content, "model")
    load_processor(content, "model")
    try:
        return from_spm.tokenizer_document(model), from_spm.config_document(model)
    except ValueError:
        return False


def charsmap(content):
    try:
        return read_charsmap(content)
    except ValueError:
        return False


def hf_tokenizer(content):
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    return carry_over(dict(zip(names, content.split(b"\n"), strict=False)), "folder").files(10, "template")


PARSERS = {
    parse.__name__: _accepts(parse)
    for parse in (checkpoint, metadata, config, safetensors, sentencepiece, charsmap, hf_tokenizer)
}


def _converted_gqa(name):
    with tempfile.TemporaryDirectory() as folder:
        streamconv.convert(DATA / "gqa", folder)
        return Path(folder, name).read_bytes()


def _tiny_checkpoints():
    from unittest import mock

    from tests.support.checkpoints import random_params, save, stacked

    params = random_params(vocab=3, hidden=2, ffn=3, layers=1, heads=1, kv=1, head_dim=2)
    with tempfile.TemporaryDirectory() as folder:
        yield save(Path(folder, "a"), params | {"step": np.int32(3), "opt_state/0": {}}).read_bytes()
        with mock.patch("flax.serialization.MAX_CHUNK_SIZE", 10):
            yield save(Path(folder, "a"), stacked(params, 1), plain=True).read_bytes()


def seeds(parser):
    """Sound inputs to start from."""
    from tests.support.spm import train

    if parser == "checkpoint":
        return list(_tiny_checkpoints())
    if parser == "metadata":
        return [(DATA / name / "metadata.pkl").read_bytes() for name in ("gqa", "half_rope")]
    if parser == "config":
        scaled = b'{"head_dim": 6, "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 9}}'
        return [_converted_gqa("config.json"), scaled]
    if parser == "safetensors":
        return [_converted_gqa("model-00001-of-00004.safetensors")]
    if parser == "sentencepiece":
        return [train("llama", vocab_size=700, character_coverage=0.98, user_defined_symbols="[INST]")]
    if parser == "charsmap":
        return [parse_spm_model((DATA / "sample/tokenizer.model").read_bytes(), "sample").charsmap]
    documents = [
        {"added_tokens": [{"id": 2, "content": "</s>"}], "model": {"vocab": {"a": 0, "<s>": 1}}},
        {"bos_token": "<s>", "added_tokens_decoder": {"3": {"content": "x"}}},
        {"eos_token": {"content": "</s>"}},
    ]
    return ["\n".join(map(json.dumps, documents)).encode()]
