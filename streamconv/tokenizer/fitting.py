"""Checking that a tokenizer has as many tokens as a model's embedding has rows."""

from __future__ import annotations

from streamconv.errors import InputError
from streamconv.tokenizer.files import Tokenizer

MOST_UNUSED_ROWS = 1024  # Embeddings are padded to a round size, but seldom by more than this.


def fit_to_embedding(tokenizer: Tokenizer, vocab: int, allow_small: bool) -> Tokenizer:
    """The tokenizer to use with an embedding of `vocab` rows. All of its ids are below `vocab`."""
    advice = "Give the tokenizer that the model was trained with"
    if tokenizer.size > vocab:
        raise InputError(
            f"the tokenizer {tokenizer.name} has {tokenizer.size:,} tokens, more than the {vocab:,} rows "
            f"of the embedding. {advice}"
        )
    if vocab - tokenizer.size > MOST_UNUSED_ROWS and not allow_small:
        raise InputError(
            f"the tokenizer {tokenizer.name} has {tokenizer.size:,} tokens, which would leave "
            f"{vocab - tokenizer.size:,} of the embedding's rows unused. {advice}, or pass "
            "--allow-small-tokenizer"
        )
    return tokenizer
