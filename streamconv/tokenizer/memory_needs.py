"""Upper estimates of the memory that each job on a tokenizer takes, from the bytes of its files alone.

A job asks the budget for its whole estimate before it starts. Were it to ask step by step, each refusal
would name a budget that is only enough for the next step. The factors are measured, with a margin.
"""

from __future__ import annotations

from collections.abc import Collection

from streamconv.basics.sizes import MIB
from streamconv.formats.json_file import memory_to_parse
from streamconv.storage import File
from streamconv.tokenizer.spm_model import MAX_FIELDS
from streamconv.tokenizer.tokenizer_json import MAX_TOKENS, LongList, TokenizerJson

FOR_AN_ORDINARY_TOKENIZER = 20 * MIB  # To convert one of up to 50,000 tokens, once its files are read.
FOR_LLAMA_3 = 32 * MIB  # To convert its tiktoken file.


def to_read(files: Collection[File]) -> int:
    """A file is in memory twice while it is read."""
    sizes = [file.size for file in files]
    return sum(sizes) + max(sizes, default=0) + max((file.read_memory for file in files), default=0)


def to_read_ids(vocabulary: LongList) -> int:
    return 190 * min(vocabulary.most_items, MAX_TOKENS) + 2 * vocabulary.size + MIB


def to_carry_over(file: TokenizerJson, spm_model: bytes | None) -> int:
    """Checking the sentencepiece model, reading the ids and rewriting the file come one after another."""
    steps = (
        to_load_sentencepiece(spm_model) if spm_model else 0,
        to_read_ids(file.vocabulary),
        len(file.content),
    )
    return max(steps) + _for_outline(file) + 2 * MIB


def _for_outline(file: TokenizerJson) -> int:
    """Its bytes are copied, and then parsed."""
    return sum(span.stop - span.start + memory_to_parse(file.content, span) for span in file.outline_spans())


def _most_pieces(spm_model: bytes) -> int:
    """In protobuf each piece opens with the byte of a line feed, and so does its text."""
    return min(spm_model.count(b"\n") // 2, MAX_FIELDS)


def to_load_sentencepiece(spm_model: bytes) -> int:
    """In the sentencepiece library, which is imported for this."""
    return 3 * MIB + 250 * _most_pieces(spm_model) + 3 * len(spm_model)


def to_convert_sentencepiece(spm_model: bytes) -> int:
    """For as many merges as real models have. The steps come one after another."""
    pieces = _most_pieces(spm_model)
    to_check_and_merge = 4 * MIB + 230 * pieces + 5 * len(spm_model)
    to_rewrite_normalizer = 14 * MIB + 120 * pieces + 2 * len(spm_model)
    is_nfkc = b"nfkc" in spm_model  # The name of its normalization.
    return max(to_check_and_merge, to_rewrite_normalizer if is_nfkc else 0)


def to_tokenize(characters: int) -> int:
    """In one call of either library."""
    return 500 * characters


def to_tokenize_with_sentencepiece(spm_model: bytes) -> int:
    names_of_pieces = 100 * _most_pieces(spm_model) + len(spm_model)
    return to_load_sentencepiece(spm_model) + names_of_pieces


def to_tokenize_with_library(file: TokenizerJson, is_release_0: bool) -> int:
    """In the tokenizers library, which takes more from release 1.0 on."""
    per_token, per_merge, per_merge_as_pair = (360, 220, 580) if is_release_0 else (420, 520, 620)
    if not file.vocabulary.is_object:  # A unigram model, for which the library builds a trie.
        per_token = 1400
    library = 12 * MIB + per_token * file.vocabulary.most_items
    if file.merges:
        library += (per_merge_as_pair if file.has_merges_as_pairs else per_merge) * file.merges.most_items
    decoded_file = (4 if b"\xf0" in file.content else 2) * len(file.content)  # Set by its widest character.
    ours = to_read_ids(file.vocabulary) // 2 + _for_outline(file)
    return library + decoded_file + ours
