"""Our own parsers as functions of bytes, for the mutation tests and for the fuzzer.

Each returns whether it accepted the input. Any exception is a bug.
"""

import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import streamconv
from streamconv import InputError
from streamconv.basics.memory import Budget
from streamconv.conversion.laying_out import Format, Target
from streamconv.conversion.record import parse_record
from streamconv.conversion.settle import settle
from streamconv.formats.json_file import parse_object
from streamconv.formats.safetensors_file import read_header
from streamconv.formats.torch_file import read_torch_file
from streamconv.settings.hf_config import read_config
from streamconv.settings.metadata import parse_metadata
from streamconv.settings.options import CheckedOptions
from streamconv.sources.checkpoint_file import read_checkpoint
from streamconv.sources.combining import combine
from streamconv.sources.inputs import open_inputs
from streamconv.storage import File
from streamconv.tokenizer.assemble import assemble
from streamconv.tokenizer.charsmap import read_charsmap
from streamconv.tokenizer.folder import TokenizerFolder
from streamconv.tokenizer.spm_model import parse_spm_model
from tests.support import DATA
from tests.support.checkpoints import EPS_AND_THETA


class Unlimited(Budget):
    def require(self, amount, step):
        """Measuring the process for every input would slow the fuzzer."""


BUDGET = Unlimited(None)
GQA = (DATA / "gqa/streaming_params").read_bytes()


class MemoryFile(File):
    name = location = "file"

    def __init__(self, content):
        self._content, self.size = content, len(content)

    def read_span(self, offset, length, buffer):
        return np.frombuffer(self._content, np.uint8, length, offset)


def _accepts(parse):
    @functools.wraps(parse)
    def run(content):
        try:
            return parse(content) is not False
        except InputError:
            return False

    return run


def _settle(content, config=None, metadata=None, **options):
    checked = CheckedOptions(no_diff_check=True, **options)
    with mock.patch.multiple(
        "streamconv.sources.checkpoint_file",
        open_file=lambda _: MemoryFile(content),
        _read_json_beside=lambda *_: config,
        _read_metadata=lambda *_: metadata,
    ):
        inputs = open_inputs(read_checkpoint("file", checked, BUDGET), checked, BUDGET)
    return settle(inputs, combine(inputs), Target(Format.FOLDER, ""))


def checkpoint(content):
    plan = _settle(content, settings={"head_dim": 2, **EPS_AND_THETA}, no_weight_check=True).plan
    return all(tensor.terms[0].view.read().size for tensor in plan.tensors)


def metadata(content):
    return _settle(GQA, metadata=parse_metadata(content, "metadata.pkl"))


def config(content):
    return _settle(GQA, config=read_config(MemoryFile(content), "file.json", BUDGET))


def safetensors(content):
    return read_header(MemoryFile(content), BUDGET)


def pytorch(content):
    arrays = read_torch_file(MemoryFile(content), BUDGET).values()
    for array in arrays:
        for offset, length in array.extents:
            assert 0 <= offset <= offset + length <= array.file.size
            if length < 2**16:  # Repeating a few values can make a tensor of any size.
                assert len(array.file.read(offset, length)) == length


def record(content):
    return parse_record(parse_object(content, "streamconv.json", BUDGET))


def sentencepiece(content):
    return assemble(TokenizerFolder("model", BUDGET, {"tokenizer.model": content}), stays=False)


def charsmap(content):
    try:
        return read_charsmap(content)
    except ValueError:
        return False


def hf_tokenizer(content):
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    found = assemble(
        TokenizerFolder("folder", BUDGET, dict(zip(names, content.split(b"\n"), strict=False))), stays=False
    )
    return found.turn_ends, found.files(10)


PARSERS = {
    parse.__name__: _accepts(parse)
    for parse in (
        checkpoint,
        metadata,
        config,
        safetensors,
        pytorch,
        record,
        sentencepiece,
        charsmap,
        hf_tokenizer,
    )
}


def _converted_gqa(name):
    with tempfile.TemporaryDirectory() as folder:
        streamconv.convert(DATA / "gqa", folder)
        return Path(folder, name).read_bytes()


def _tiny_checkpoints():
    from tests.support.checkpoints import random_params, save, stacked

    params = random_params(vocab=3, hidden=2, ffn=3, layers=1, heads=1, kv=1, head_dim=2)
    with tempfile.TemporaryDirectory() as folder:
        yield save(Path(folder, "a"), params | {"step": np.int32(3), "opt_state/0": {}}).read_bytes()
        with mock.patch("tests.support.checkpoints.CHUNK_BYTES", 10):
            yield save(Path(folder, "a"), stacked(params, 1), plain=True).read_bytes()


def seeds(parser):
    """Sound inputs to start from."""
    from tests.support.spm import train

    if parser == "checkpoint":
        return list(_tiny_checkpoints())
    if parser == "metadata":
        return [(DATA / name / "metadata.pkl").read_bytes() for name in ("gqa", "half_rope")]
    if parser == "config":
        rope = b'{"rope_type": "linear", "factor": 2, "rope_theta": 9}'
        scaled = b'{"head_dim": 6, "rms_norm_eps": 1, "rope_parameters": %s}' % rope
        return [_converted_gqa("config.json"), scaled]
    if parser == "safetensors":
        return [_converted_gqa("model-00001-of-00004.safetensors")]
    if parser == "pytorch":
        return [(DATA / "pytorch/odd_tensors.bin").read_bytes()]
    if parser == "record":
        return [_converted_gqa("streamconv.json")]
    if parser == "sentencepiece":
        return [train("llama", vocab_size=700, character_coverage=0.98, user_defined_symbols="[INST]")]
    if parser == "charsmap":
        return [parse_spm_model((DATA / "sample/tokenizer.model").read_bytes(), "sample").charsmap]
    documents = [
        {
            "added_tokens": [{"id": 2, "content": "</s>"}],
            "model": {"vocab": {"a": 0, "<s>": 1}, "merges": ["a a"]},
        },
        {
            "bos_token": "<s>",
            "added_tokens_decoder": {"3": {"content": "x"}},
            "chat_template": "{% for m in x %}{% if a %}{{ m.content }}{% endif %}<s>{% endfor %}",
        },
        {"eos_token": {"content": "</s>"}},
    ]
    return ["\n".join(map(json.dumps, documents)).encode()]
