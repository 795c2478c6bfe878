"""What transformers 4.41 cannot load. The trainers that read a Hugging Face tokenizer still use it."""

from __future__ import annotations

from dataclasses import replace

from streamconv.basics.memory import Budget
from streamconv.tokenizer import classes
from streamconv.tokenizer import config as configs
from streamconv.tokenizer.chat_template import config_with_templates, stated_templates
from streamconv.tokenizer.folder import (
    MERGES,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_JSON,
    VOCAB,
    TokenizerFolder,
    gather,
)
from streamconv.tokenizer.tokenizer_json import TokenizerJson


def loads_in_trainers(location: str, budget: Budget) -> bool:
    """Whether a folder's tokenizer will do as it lies there. Reads its files, but no vocabulary's ids."""
    found = replace(gather(location, budget), for_trainers=True)
    with found.faults_reported():
        config = configs.stated_config(found)
        name = classes.class_of(config, {})
        if (
            found.as_stored != found.contents
            or has_newer_map(found)
            or name not in classes.DEFAULT_TOKENS
            or config["tokenizer_class"] in classes.OTHER_NAMES
            or config != configs.for_transformers_4(configs.without_blank_roles(config))
            or config != config_with_templates(config, stated_templates(found, config))
        ):
            return False
        if TOKENIZER_JSON not in found.contents:
            return VOCAB in found.contents and MERGES in found.contents
        if name == classes.LLAMA and config.get("add_prefix_space") is not None:  # It reads tokenizer.model.
            return classes.is_rebuilt_by_both(config, found)
        return not TokenizerJson(found.contents[TOKENIZER_JSON]).has_merges_as_pairs


def has_newer_map(found: TokenizerFolder) -> bool:
    """4.41 fails on a token in the map of special tokens that has the flag "special"."""
    return b'"special"' in found.contents.get(SPECIAL_TOKENS_MAP, b"")


def can_write_merges_as_text(file: TokenizerJson) -> bool:
    """The old form is "a b". The library takes one that starts with #version for a comment."""
    merges = (" ".join(merge) for merge in file.merges or ())
    return all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in merges)
