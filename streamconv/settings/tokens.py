"""The ids at which a text starts, stops and is padded, once a tokenizer has had its say."""

from __future__ import annotations

import re
from collections.abc import Sequence

from streamconv.errors import InputError, Remedy, SettingError
from streamconv.families.rules import SCORE_HEAD
from streamconv.settings.claims import Setting
from streamconv.settings.resolve import Resolved, settled
from streamconv.tokenizer import Tokenizer
from streamconv.weights.matching import Weights

MOST_UNUSED_ROWS = 1024  # Embeddings are padded to a round size, but not by more than this.

_FROM_TOKENIZER = "tokenizer"
_MEANT_FOR_PADDING = re.compile(r"(?i)(?<![a-z])pad(?![a-z])")


def as_list(value: int | Sequence[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def check_size(tokenizer: Tokenizer, vocab: int, allow_small: bool) -> None:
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


def settle_tokens(
    weights: Weights, resolved: Resolved, tokenizer: Tokenizer | None, base_ends: Sequence[int]
) -> tuple[Resolved, Tokenizer | None]:
    """Only --set outranks a tokenizer. `base_ends` are from the base model's generation config."""
    settings = dict(resolved.settings)

    def decide(key: str, value: object, origin: str = _FROM_TOKENIZER) -> None:
        if key not in settings or not settings[key].origin.startswith("--set"):
            settings[key] = Setting(value, origin)

    stated = settings["eos_token_id"]
    of_base = [*as_list(stated.value if stated.origin.startswith("--") else None), *base_ends]
    if tokenizer is None:
        ends = [*of_base] if base_ends else []
        origin = "--config"
    else:
        if "bos_token" in tokenizer.roles:
            decide("bos_token_id", tokenizer.roles["bos_token"])
        # A base's ids may be from another vocabulary, in which case they are no special tokens here.
        listed = [*tokenizer.listed_ends, *(id for id in of_base if id in tokenizer.special.values())]
        # Early configs list these two as ends.
        mistaken = settings["bos_token_id"].value, tokenizer.roles.get("unk_token")
        listed = [id for id in listed if id not in mistaken and 0 <= id < tokenizer.size]
        ends = [*as_list(tokenizer.roles.get("eos_token")), *listed, *tokenizer.turn_ends]
        origin = _FROM_TOKENIZER
    ends = list(dict.fromkeys(ends))
    if ends or (tokenizer and "eos_token" in tokenizer.roles):
        decide("eos_token_id", ends if len(ends) > 1 else next(iter(ends), None), origin)

    if resolved.model.head == SCORE_HEAD:
        tokenizer = _settle_padding(settings, tokenizer)
    elif tokenizer and "pad_token_id" in settings and tokenizer.roles.get("pad_token") is not None:
        decide("pad_token_id", tokenizer.roles["pad_token"])
    return settled(weights, settings), tokenizer


def _settle_padding(settings: dict[str, Setting], tokenizer: Tokenizer | None) -> Tokenizer | None:
    """transformers scores the last token that is not padding, so EOS must not be the padding."""
    ends, stated = as_list(settings["eos_token_id"].value), settings.pop("pad_token_id", None)
    if stated and stated.origin.startswith("--set"):
        if stated.value in ends or (tokenizer and stated.value not in tokenizer.special.values()):
            raise InputError(
                "a reward model's pad_token_id must be one of the tokenizer's special tokens, and not EOS"
            )
        choices = [stated]
    elif tokenizer is None:
        choices = [stated] if stated else []
    else:
        ids = [tokenizer.roles.get("pad_token"), tokenizer.roles.get("unk_token")]
        ids += [id for text, id in tokenizer.special.items() if _MEANT_FOR_PADDING.search(text)]
        choices = [Setting(id, _FROM_TOKENIZER) for id in ids]
        choices[1:1] = [stated] if stated and stated.value in tokenizer.special.values() else []
    chosen = next((choice for choice in choices if choice.value not in (None, *ends)), None)
    if chosen:
        settings["pad_token_id"] = chosen
    elif tokenizer:
        raise SettingError(
            "a reward model needs a padding token other than EOS, and its tokenizer has neither one nor "
            "an unknown token",
            Remedy({"pad_token_id": "N"}, "with the id of a special token that texts never end in"),
        )
    return tokenizer.with_padding(chosen.value) if tokenizer and chosen else tokenizer
