"""Add, remove or edit a small file or a key. If transformers then loads anything else, `verify` says so."""

import random
import shutil

import pytest

import streamconv
from tests.support import DATA, config_of, fill
from tests.support.behaviour import behaviours

SAMPLE, TOKENIZER = DATA / "sample", DATA / "sample/tokenizer.model"
TEMPLATE = "{% for m in messages %}{{ m.content }}!{{ eos_token }}{% endfor %}"
NEW_FILES = {
    "chat_template.jinja": TEMPLATE,
    "chat_template.json": {"chat_template": TEMPLATE},
    "additional_chat_templates/default.jinja": TEMPLATE,
    "additional_chat_templates/tools.jinja": TEMPLATE,
    "special_tokens_map.json": {"eos_token": "<unk>", "pad_token": "<s>"},
    "added_tokens.json": {"wolf": 448},
    "adapter_config.json": {"peft_type": "LORA"},
}
NEW_KEYS = {
    "config.json": {
        "is_causal": False,
        "sliding_window": 4,
        "do_sample": True,
        "attention_dropout": 0.5,
        "own": 1,
    },
    "generation_config.json": {"temperature": 0.1, "suppress_tokens": [5], "pad_token_id": 2},
    "tokenizer_config.json": {
        "chat_template": TEMPLATE,
        "pad_token": "<s>",
        "add_eos_token": True,
        "padding_side": "right",
    },
}


def changed(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, (int, float)):
        return value * 2 + rng.choice([0, 1, 75])
    return {"<s>": "<unk>", "</s>": "<s>", "silu": "relu"}.get(value) if isinstance(value, str) else None


def changes(folder, rng):
    """Each is a file, the key that changes if only one does, and the new content or None."""
    for name, content in NEW_FILES.items():
        yield name, None, content
    for name in sorted(path.name for path in folder.iterdir() if path.suffix in (".json", ".model")):
        if name != "streamconv.json":
            yield name, None, None
    for name in (*NEW_KEYS, "tokenizer.json"):
        document = config_of(folder, name)
        for key, value in NEW_KEYS.get(name, {}).items():
            yield name, key, document | {key: value}
        for key, value in document.items():
            yield name, key, document | {key: changed(value, rng)}
            yield name, key, {other: document[other] for other in document if other != key}


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("gives_tokenizer", [True, False])
def test_every_change_that_matters_fails_or_is_listed(tmp_path, out, has_record, gives_tokenizer):
    streamconv.convert(SAMPLE, out, tokenizer=TOKENIZER)
    if not has_record:
        (out / "streamconv.json").unlink()
    options = {"tokenizer": TOKENIZER} if gives_tokenizer else {}
    passed, count = {}, 0
    for count, (name, key, content) in enumerate(changes(out, random.Random(0))):
        folder = shutil.copytree(out, tmp_path / str(count))
        (folder / name).unlink() if content is None else fill(folder, {name: content})
        try:
            result = streamconv.verify(SAMPLE, folder, **options)
        except streamconv.StreamconvError:
            continue
        listed = " ".join([*result.unchecked_settings, *result.unchecked_files])
        is_of_tokenizer = "config.json" not in name or "tokenizer" in name
        signs = (name, "the tokenizer;") if is_of_tokenizer else (key or name,)
        if not any(sign in listed for sign in signs):
            passed[folder] = name, key
    assert count > 80

    before, *after = behaviours([out, *passed], release=5)
    assert [change for change, found in zip(passed.values(), after, strict=True) if found != before] == []
