"""What a trained embedding shows of the tokenizer that it was trained with."""

from __future__ import annotations

from streamconv.tokenizer import Tokenizer
from streamconv.views import Weight


def refuse_foreign_tokenizer(embedding: Weight, tokenizer: Tokenizer) -> None:
    """Makes no claim yet."""
