"""Another padding token, as each release of transformers loads it."""

import pytest

from streamconv.basics.memory import Budget
from streamconv.tokenizer import load_tokenizer
from tests.full.tokenizer.test_same_behaviour import probe
from tests.support import CASES, TOOLS, contents, fill
from tests.support.spm import train

NEW = {"added_tokens.json": {"<new>": 1200}, "special_tokens_map.json": {"pad_token": "<named>"}}
GIVEN = {
    "sentencepiece": ({"tokenizer.model": train("ahma"), **NEW}, [0, 1200, None]),
    "rebuilt": (contents(CASES / "add_prefix_space/hf"), [0, 2049]),
    "bytes": (contents(CASES / "pad_token") | {"added_tokens.json": {"<new>": 261}}, [258, 261]),
}


@pytest.mark.parametrize("release", ["4.41", "4", "5"])
def test_another_padding_token_changes_no_ids(tmp_path, release):
    folders = {}
    for kind, (files, ids) in GIVEN.items():
        tokenizer = load_tokenizer(str(fill(tmp_path / kind / "given", files)), Budget(None))
        folders[kind, "before"] = fill(tmp_path / kind / "before", tokenizer.files(64))
        for id in ids:
            folders[kind, id] = fill(tmp_path / kind / str(id), tokenizer.with_padding(id).files(64))
    answers = probe(f"transformers{release}", folders.values(), PYTHONPATH=str(TOOLS / "protobuf"))
    for kind, (_, ids) in GIVEN.items():
        before = {key: answer for key, answer in answers[folders[kind, "before"]].items() if "ids" in key}
        for id in ids:
            assert (before | {"pad": id}).items() <= answers[folders[kind, id]].items(), (kind, id)
