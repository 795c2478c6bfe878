"""Run a converted model on one text. Wrong settings, which no comparison of bytes shows, score worse."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamconv.checking.default_text import DEFAULT_TEXT
from streamconv.checking.stored_model import BAND_ROWS, BAND_VALUES, StoredModel
from streamconv.commands.options import checked_location, checked_user_settings
from streamconv.errors import InputError, UsageError, os_errors_reported
from streamconv.llama.forward import activation_bytes, final_states
from streamconv.llama.tensors import SCORE_HEAD
from streamconv.memory import Budget, parse_budget
from streamconv.sizes import MIB
from streamconv.storage import Array, open_folder
from streamconv.storage.locations import Location
from streamconv.tokenizer.text import Tokenized, with_sentencepiece, with_tokenizer_json

MAX_TEXT_LENGTH = 1_000_000
_LIKELIEST = 5
_MATRIX_LIBRARY_BYTES = 8 * MIB


@dataclass(frozen=True)
class NextToken:
    id: int
    piece: str | None
    probability: float


@dataclass(frozen=True)
class ScoreResult:
    """A reward model has only a `reward`, and a language model has the rest."""

    tokens: int
    loss: float | None = None  # The mean over every token after the first, in nats.
    perplexity: float | None = None
    next_tokens: list[NextToken] = field(default_factory=list)
    reward: float | None = None
    logits: Array | None = field(default=None, repr=False)  # A row for each token, if asked for.


def score(
    folder: Location,
    *,
    text: str | None = None,
    ids: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    max_memory: int | str | None = None,
    keep_logits: bool = False,
) -> ScoreResult:
    """One forward pass. `text` gets BOS and `ids` are used as they are; the default is an English text."""
    budget, overrides = Budget(parse_budget(max_memory)), checked_user_settings(settings)
    if text is not None and ids is not None:
        raise UsageError("--text and --ids exclude each other")
    location = checked_location(folder, "FOLDER")
    with os_errors_reported(location), ExitStack() as stack, np.errstate(all="ignore"):
        model = StoredModel(open_folder(location), overrides, stack)
        tokens, pieces = _tokenize(model, location, text) if ids is None else _as_given(location, ids)
        _check_ids(model, tokens)
        logit_count = len(tokens) * model.sizes.vocab if keep_logits else 0
        working = 16 * BAND_VALUES + 16 * BAND_ROWS * len(tokens) + _MATRIX_LIBRARY_BYTES + model.read_memory
        budget.spare(activation_bytes(model.sizes, len(tokens)) + working + 4 * logit_count)
        states = final_states(model, model.settings, model.sizes, tokens)
        if model.head is SCORE_HEAD:
            rewards = states @ model.rows(SCORE_HEAD.hf_name(), range(1)).T
            return ScoreResult(
                len(tokens), reward=_finite(rewards[-1, 0]), logits=rewards if keep_logits else None
            )
        return _score_predictions(model, pieces, states, tokens, keep_logits)


def _tokenize(model: StoredModel, folder: str, given: str | None) -> Tokenized:
    text = DEFAULT_TEXT if given is None else given
    if len(text) > MAX_TEXT_LENGTH or any("\ud800" <= char <= "\udfff" for char in text):
        raise UsageError(f"the text must be valid Unicode of at most {MAX_TEXT_LENGTH:,} characters")
    found = with_sentencepiece(folder, text) or with_tokenizer_json(folder, text)
    if found is None:
        raise InputError(
            "scoring a text needs a tokenizer.model in the folder, or a tokenizer.json and "
            "`pip install tokenizers`. Convert with --tokenizer, or give token ids with --ids"
        )
    bos = model.settings.get("bos_token_id", 1)
    ids = ([] if bos is None else [bos]) + found.ids
    return Tokenized(ids[: model.settings["max_position_embeddings"]] if given is None else ids, found.pieces)


def _as_given(folder: str, ids: Sequence[int]) -> Tokenized:
    """A tokenizer.json is too heavy to load only for the names of five tokens."""
    found = with_sentencepiece(folder, "")
    return Tokenized([int(id) for id in ids], found.pieces if found else [])


def _check_ids(model: StoredModel, ids: list[int]) -> None:
    least, context = 1 if model.head is SCORE_HEAD else 2, model.settings["max_position_embeddings"]
    if not least <= len(ids) <= context:
        raise InputError(f"there are {len(ids)} tokens; this model can score from {least} to {context}")
    for id in ids:
        if not 0 <= id < model.sizes.vocab:
            raise InputError(f"the token id {id} is outside the vocabulary of {model.sizes.vocab}")


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise InputError("the model's output is NaN or infinite, so it is not a working model")
    return float(value)


def _score_predictions(
    model: StoredModel, pieces: list[str], states: Array, ids: list[int], keep_logits: bool
) -> ScoreResult:
    """All logits at once could take gigabytes, so the softmax's sums grow a band of tokens at a time."""
    targets = np.array(ids[1:])
    log_totals, target_logits = np.full(len(ids), -np.inf), np.empty(len(targets))
    last = np.empty(model.sizes.vocab, np.float32)
    kept = np.empty((len(ids), model.sizes.vocab), np.float32) if keep_logits else None
    for part, band in model.bands(model.head.hf_name()):
        logits = states @ band.T
        top = logits.max(axis=1)
        log_totals = np.logaddexp(log_totals, top + np.log(np.exp(logits - top[:, None]).sum(axis=1)))
        here = np.flatnonzero((part.start <= targets) & (targets < part.stop))
        target_logits[here] = logits[here, targets[here] - part.start]
        last[part] = logits[-1]
        if kept is not None:
            kept[:, part] = logits
    loss, last_total = _finite(np.mean(log_totals[:-1] - target_logits)), _finite(log_totals[-1])
    likeliest = [
        NextToken(id, pieces[id] if id < len(pieces) else None, math.exp(float(last[id]) - last_total))
        for id in np.argsort(-last, kind="stable")[:_LIKELIEST].tolist()
    ]
    perplexity = math.exp(min(loss, 700))  # Beyond this it is no longer a float.
    return ScoreResult(len(ids), loss, perplexity, likeliest, logits=kept)
