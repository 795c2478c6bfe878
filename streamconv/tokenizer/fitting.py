"""Checking that a tokenizer has as many tokens as a model's embedding has rows."""

from __future__ import annotations

import re
from dataclasses import replace

from streamconv.basics.errors import InputError
from streamconv.formats import json_file
from streamconv.tokenizer.config import ROLES, TokenizerConfig, padding_options
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.folder import ADDED_TOKENS, TOKENIZER_JSON
from streamconv.tokenizer.tokenizer_json import TokenizerJson, inserted_ids

MOST_UNUSED_ROWS = 1024  # Embeddings are padded to a round size, but seldom by more than this.

_NAMED_FOR_PADDING = re.compile(r"(?i)\W+pad(ding)?\W+")  # <pad>, [PAD], <|padding|>


def fit_to_embedding(tokenizer: Tokenizer, vocab: int, allow_small: bool) -> Tokenizer:
    """The tokenizer to use with an embedding of `vocab` rows. All of its ids are below `vocab`."""
    if tokenizer.size == vocab + 1 and _is_added_padding(tokenizer, vocab):
        tokenizer = _without_padding_token(tokenizer, vocab)
    advice = "Give the tokenizer that the model was trained with"
    if tokenizer.size > vocab:
        raise InputError(
            f"the tokenizer {tokenizer.name} has {tokenizer.size:,} tokens, more than the {vocab:,} rows "
            f"of the model's embedding. {advice}, or add rows with --set vocab_size={tokenizer.size}"
        )
    if outside := [id for id in tokenizer.inserted if id >= vocab]:
        raise InputError(
            f"the tokenizer {tokenizer.name} adds the id {outside[0]:,} to texts, but the model's embedding "
            f"has only {vocab:,} rows. The id is in the post_processor or the padding of {TOKENIZER_JSON}. "
            f"{advice}"
        )
    unused = vocab - tokenizer.size
    if unused > MOST_UNUSED_ROWS and tokenizer.rows_of_own_model != vocab and not allow_small:
        raise InputError(
            f"the tokenizer {tokenizer.name} has {tokenizer.size:,} tokens, which would leave {unused:,} "
            f"rows of the model's embedding unused. {advice}. If this is that tokenizer, pass "
            "--allow-small-tokenizer"
        )
    return tokenizer


def _is_added_padding(tokenizer: Tokenizer, id: int) -> bool:
    """Some published tokenizers, such as Llama 2's, add a padding token that their model has no row for."""
    if id < tokenizer.vocabulary.size:
        return False
    roles = [role for role in ROLES if tokenizer.roles.get(role) == id]
    return roles == ["pad_token"] if roles else bool(_NAMED_FOR_PADDING.fullmatch(tokenizer.added[id]))


def _without_padding_token(tokenizer: Tokenizer, id: int) -> Tokenizer:
    """Its id would crash the model, so no file may give it, neither for padding nor for its text."""
    text, config, contents, inserted = tokenizer.added[id], tokenizer.config, dict(tokenizer.contents), []
    if TOKENIZER_JSON in contents:
        file = TokenizerJson(contents[TOKENIZER_JSON])
        outline = file.read_outline(tokenizer.name, tokenizer.budget)
        added = [token for token in outline.get("added_tokens") or () if token["id"] != id]
        config = padding_options(outline) | config
        outline |= {"added_tokens": added, "padding": None}
        contents[TOKENIZER_JSON], inserted = file.with_outline(outline), inserted_ids(outline)
    if ADDED_TOKENS in contents:
        ids = json_file.parse_object(contents[ADDED_TOKENS], tokenizer.name, tokenizer.budget)
        contents[ADDED_TOKENS] = json_file.serialize({other: ids[other] for other in ids if other != text})
    smaller = replace(
        tokenizer,
        added={other: content for other, content in tokenizer.added.items() if other != id},
        stated_added={other: token for other, token in tokenizer.stated_added.items() if other != id},
        roles={role: other for role, other in tokenizer.roles.items() if other != id},
        special={content: other for content, other in tokenizer.special.items() if other != id},
        listed_ends=[other for other in tokenizer.listed_ends if other != id],
        inserted=inserted,
        contents=contents,
        notes=(*tokenizer.notes, f"the padding token {text} is left out, as the model has no row for it"),
    ).with_config(_config_without(config, text))

    # Padded positions are masked, so any token that has a row can stand in.
    stand_ins = [smaller.roles.get(role) for role in ("pad_token", "unk_token", "eos_token")]
    stand_in = next((other for other in stand_ins if other in smaller.added), None)
    was_padding = tokenizer.roles.get("pad_token") == id
    return smaller.with_padding(stand_in) if was_padding and stand_in is not None else smaller


def _config_without(config: TokenizerConfig, text: str) -> TokenizerConfig:
    """A token may be named under any key, on its own or in a list or an object of tokens."""

    def is_it(value: object) -> bool:
        return (value.get("content") if isinstance(value, dict) else value) == text

    def without(value: object) -> object:
        if is_it(value):
            return None
        if isinstance(value, dict):
            return {key: token for key, token in value.items() if not is_it(token)}
        return [token for token in value if not is_it(token)] if isinstance(value, list) else value

    return {key: without(value) for key, value in config.items()}
