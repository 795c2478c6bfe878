"""Run a converted model on one text. Wrong settings, which no comparison of bytes shows, score worse."""

from __future__ import annotations

import io
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.errors import InputError, MismatchError, UsageError, os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress
from streamconv.conversion.as_stored import open_model
from streamconv.families.family import Model
from streamconv.families.rules import SCORE_HEAD
from streamconv.scoring.attention import refuse_unknown_scaling
from streamconv.scoring.default_text import DEFAULT_TEXT
from streamconv.scoring.forward import ForwardPass, Tile
from streamconv.scoring.windows import Windows
from streamconv.settings.facts import ALPHA, SAMPLING
from streamconv.settings.options import check_callbacks, check_options, checked_location, expect
from streamconv.storage import open_file
from streamconv.storage.locations import Location
from streamconv.tokenizer.text import Tokenized, with_sentencepiece, with_tokenizer_json

MAX_TEXT_LENGTH = 1_000_000
_LIKELIEST = 5
_IDLE_SETTINGS = {
    "rope_layout": "that decides how `convert` orders the rows. Convert with it and --overwrite",
    **dict.fromkeys(SAMPLING, "it generates no text"),
    ALPHA: "that is fixed when an adapter is merged. Convert with it and --overwrite",
    "eos_token_id": "the loss does not depend on it",
    "pad_token_id": "the loss does not depend on it",
}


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
    notes: list[str] = field(default_factory=list)
    memory_allowed: int = 0


def score(
    folder: Location,
    *,
    text: str | None = None,
    text_file: Location | None = None,
    ids: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    max_loss: float | None = None,
    max_memory: int | str | None = None,
    keep_logits: bool = False,
    on_progress: OnProgress | None = None,
) -> ScoreResult:
    """Scores all of a text, which gets BOS, or of `ids` as they are. The default is an English text.

    Raises MismatchError, with the result as its `result`, if the loss is above `max_loss`.
    """
    options = check_options({"settings": settings, "max_memory": max_memory})
    budget, location = Budget(options.max_memory), checked_location(folder, "FOLDER")
    check_callbacks(on_progress=on_progress)
    if sum(given is not None for given in (text, text_file, ids)) > 1:
        raise UsageError("--text, --text-file and --ids exclude each other")
    if max_loss is not None and not expect(max_loss, (int, float), "--max-loss", "a number") >= 0:
        raise UsageError("--max-loss must be a number of at least 0")
    for key, reason in _IDLE_SETTINGS.items():
        if key in options.settings:
            raise UsageError(f"score cannot try another {key}, as {reason}")
    with os_errors_reported(location), np.errstate(all="ignore"):
        if text_file is not None:
            text = _read_text(checked_location(text_file, "--text-file"), budget)
        text = _checked_text(text)
        model, weights = open_model(location, options, budget)
        if max_loss is not None and model.head == SCORE_HEAD:
            raise UsageError("--max-loss needs a language model, and a reward model has no loss")
        refuse_unknown_scaling(model)
        bos = model.bos_token_id if ids is None else None
        tokens, pieces = _tokenize(location, text, bos, budget) if ids is None else _as_given(ids)
        _check_ids(model, tokens)
        windows = Windows(tokens, model.max_position_embeddings, repeats_bos=bos is not None)
        kept_logits = 4 * len(tokens) * model.vocab_size if keep_logits else 0
        softmax = 24 * model.vocab_size + 32 * len(tokens)  # The last token's logits, sorted, and each sum.
        with ForwardPass(weights, model, windows) as forward:
            tiles = forward.logits(budget, kept_logits + softmax, on_progress)
            result = (
                _score_reward(tiles, keep_logits)
                if model.head == SCORE_HEAD
                else _score_predictions(tiles, model.vocab_size, tokens, pieces, keep_logits)
            )
    result = replace(result, memory_allowed=budget.allowed)
    if (count := len(windows.spans)) > 1:
        result.notes.append(f"the text was scored in {count:,} windows of up to {windows.context:,} tokens")
    if max_loss is not None and result.loss is not None and result.loss > max_loss:
        error = MismatchError(f"the loss is {result.loss:.4f}, above --max-loss {max_loss:g}")
        error.result = result
        raise error
    return result


def _checked_text(text: str | None) -> str:
    text = DEFAULT_TEXT if text is None else str(expect(text, str, "--text", "a text"))
    if len(text) > MAX_TEXT_LENGTH:
        raise UsageError(f"the text has {len(text):,} characters, and at most {MAX_TEXT_LENGTH:,} are scored")
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise UsageError("the text must be valid Unicode")
    return text


def _read_text(location: str, budget: Budget) -> str:
    file = open_file(location)
    file.refuse_over(4 * (MAX_TEXT_LENGTH + 1), "a text")  # One more for a byte-order mark.
    budget.require(8 * file.size, f"reading {file.name}")
    try:
        return io.TextIOWrapper(io.BytesIO(file.read_whole(file.size, "a text")), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None


def _tokenize(folder: str, text: str, bos: int | None, budget: Budget) -> Tokenized:
    found = with_sentencepiece(folder, text, budget) or with_tokenizer_json(folder, text, budget)
    if found is None:
        raise InputError(
            "scoring a text needs a tokenizer.model or a tokenizer.json in the folder. Convert with "
            "--tokenizer, or give token ids with --ids"
        )
    if bos is not None:
        found.ids.insert(0, bos)
    return found


def _as_given(ids: Sequence[int]) -> Tokenized:
    try:
        return Tokenized([operator.index(id) for id in ids], [])
    except TypeError:
        raise UsageError("--ids must be a list of whole numbers") from None


def _check_ids(model: Model, ids: Sequence[int]) -> None:
    least, context = 1 if model.head == SCORE_HEAD else 2, model.max_position_embeddings
    if min(len(ids), context) < least:
        raise InputError(
            f"there are {len(ids)} tokens and the context is {context:,}; a score needs at least {least}"
        )
    if model.head == SCORE_HEAD and len(ids) > context:
        raise InputError(
            f"there are {len(ids):,} tokens, and a reward model judges a text as a whole, so it must fit "
            f"the context of {context:,}. Give a shorter text"
        )
    for id in ids:
        if not 0 <= id < model.vocab_size:
            raise InputError(f"the token id {id} is outside the vocabulary of {model.vocab_size}")


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise InputError("the model's output is NaN or infinite, so it is not a working model")
    return float(value)


def _score_reward(tiles: Iterable[Tile], keep_logits: bool) -> ScoreResult:
    rewards = np.concatenate([logits.copy() for *_, logits in tiles])
    return ScoreResult(len(rewards), reward=_finite(rewards[-1, 0]), logits=rewards if keep_logits else None)


def _score_predictions(
    tiles: Iterable[Tile], vocab: int, ids: Sequence[int], pieces: Sequence[str], keep_logits: bool
) -> ScoreResult:
    """All logits at once could take gigabytes, so the softmax's sums grow a tile at a time."""
    targets = np.array(ids[1:])
    log_totals, target_logits = np.empty(len(ids)), np.empty(len(targets))
    last = np.empty(vocab, np.float32)
    kept = np.empty((len(ids), vocab), np.float32) if keep_logits else None
    for rows, part, logits in tiles:
        here = np.flatnonzero((part.start <= targets[rows]) & (targets[rows] < part.stop))
        target_logits[rows][here] = logits[here, targets[rows][here] - part.start]
        last[part] = logits[-1]
        if kept is not None:
            kept[rows, part] = logits
        top = logits.max(axis=1)
        logits -= top[:, None]
        sums = top + np.log(np.exp(logits, out=logits).sum(axis=1))
        # Where two windows share a token, the later one starts that row anew.
        log_totals[rows] = np.logaddexp(log_totals[rows], sums) if part.start else sums
    loss, last_total = _finite(np.mean(log_totals[:-1] - target_logits)), _finite(log_totals[-1])
    likeliest = [
        NextToken(id, pieces[id] if id < len(pieces) else None, math.exp(float(last[id]) - last_total))
        for id in np.argsort(-last, kind="stable")[:_LIKELIEST].tolist()
    ]
    perplexity = math.exp(min(loss, 700))  # Beyond this it is no longer a float.
    return ScoreResult(len(ids), loss, perplexity, likeliest, logits=kept)
