"""The ids at which a text starts, stops and is padded, once the tokenizer has had its say."""

from __future__ import annotations

import re
from collections.abc import Sequence

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families import values
from streamconv.families.matching import Weights
from streamconv.settings.decide import (
    ends_with,
    is_chosen,
    ranked,
    tokenizer_origin,
    without_mistaken_tokens,
)
from streamconv.settings.facts import BOS, EOS, PAD, TOKEN_KEYS, Claim, Decision, Origin, as_list
from streamconv.settings.generation import Generation
from streamconv.settings.resolve import Decisions
from streamconv.tokenizer import Tokenizer

_MEANT_FOR_PADDING = re.compile(r"(?i)(?<![a-z])pad(?![a-z])")
_FROM_TOKENIZER = tokenizer_origin(lies_beside_sources_config=False)


def _as_setting(ids: Sequence[int]) -> int | list[int] | None:
    unique = list(dict.fromkeys(ids))
    return unique if len(unique) > 1 else next(iter(unique), None)


def generation_claim(generation: Generation, weights: Weights, claims: Sequence[Claim]) -> Claim:
    """A generation config often lists more end tokens than the config.json beside it."""
    origin = generation.origin
    try:
        listed = as_list(values.tokens(without_mistaken_tokens(generation.document, weights).get(EOS)))
    except ValueError as rule:
        raise InputError(f"{generation.name} has an {EOS} that is not {rule}") from None
    in_config = [id for claim in claims if claim.origin == origin for id in as_list(claim.values.get(EOS))]
    return Claim(origin, {EOS: _as_setting([*in_config, *listed])} if listed else {})


def tokenizer_claim(tokenizer: Tokenizer, origin: Origin, claims: Sequence[Claim]) -> Claim:
    roles, ends = tokenizer.roles, ends_with(tokenizer, claims)
    stated: dict[str, object] = {BOS: roles["bos_token"]} if "bos_token" in roles else {}
    if ends or "eos_token" in roles:
        stated[EOS] = _as_setting(ends)
    if any(claim.values.get(PAD) is not None for claim in claims) and roles.get("pad_token") is not None:
        stated[PAD] = roles["pad_token"]
    return Claim(origin, stated)


def refuse_endless_generation(tokenizer: Tokenizer, eos: Decision) -> None:
    if tokenizer.has_unknown_turn_end and not is_chosen(eos):
        ids = ",".join([*map(str, as_list(eos.value)), "ID"])
        raise SettingError(
            "streamconv cannot tell which token ends the model's turn in this chat template, and generation "
            "would run on past the answer",
            Remedy({EOS: f"'[{ids}]'"}, "with the id of the token that the template writes after an answer"),
        )


def reward_padding(
    decisions: Decisions, claims: Sequence[Claim], tokenizer: Tokenizer | None, is_from_easylm: bool
) -> Decision | None:
    """transformers scores the last token that is not padding, and EasyLM the last of all, which is EOS.

    So a model from EasyLM must not pad with EOS. One that transformers trained keeps its padding, even EOS.
    """
    ends, stated = as_list(decisions[EOS].value), ranked(claims, PAD)
    of_tokenizer = [Decision(tokenizer.roles.get("pad_token"), _FROM_TOKENIZER)] if tokenizer else []
    own = [each for each in (*stated, *of_tokenizer) if each.value is not None]
    if own and not is_from_easylm:
        return own[0]
    if stated and is_chosen(stated[0]):
        pad = stated[0].value
        if pad in ends or (tokenizer and pad not in tokenizer.special.values()):
            raise InputError(
                f"a reward model's {PAD} must be one of the tokenizer's special tokens, and not EOS"
            )
        return stated[0]
    candidates = stated
    if tokenizer:
        named_so = [id for text, id in tokenizer.special.items() if _MEANT_FOR_PADDING.search(text)]
        candidates = [
            *of_tokenizer,
            *(opinion for opinion in stated if opinion.value in tokenizer.special.values()),
            *(Decision(id, _FROM_TOKENIZER) for id in (tokenizer.roles.get("unk_token"), *named_so)),
        ]
    padding = next((candidate for candidate in candidates if candidate.value not in (None, *ends)), None)
    if tokenizer and padding is None:
        raise SettingError(
            "a reward model needs a padding token other than EOS, and its tokenizer has neither one nor "
            "an unknown token",
            Remedy({PAD: "N"}, "with the id of a special token that texts never end in"),
        )
    return padding


def refuse_ids_outside(decisions: Decisions, vocab: int) -> None:
    for key in TOKEN_KEYS:
        largest = max(as_list(decisions[key].value), default=0) if key in decisions else 0
        if largest >= vocab:
            raise SettingError(
                f"{key} {largest} ({decisions[key].origin.label}) is outside the vocabulary of {vocab}",
                Remedy({key: "N"}),
            )
