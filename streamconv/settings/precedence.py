"""Whose word counts. docs/settings.md has the same table for users.

The shapes come before everything here: a claim that contradicts them is an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from streamconv.families.family import Topic
from streamconv.settings.claims import Claim, Decision, Party


class Precedence(NamedTuple):
    order: tuple[Party, ...]  # The first of these that gives a value decides.
    # If the source decides and one of these says otherwise, the command stops and names both values.
    must_agree_with_source: tuple[Party, ...] = ()


_CHOSEN = (Party.USER,)
_LAST_RESORTS = (Party.BESIDE_WEIGHTS, Party.WEIGHTS, Party.DEFAULT)
_USUAL_ORDER = (*_CHOSEN, Party.SOURCE, Party.BASE, Party.PRESET, *_LAST_RESORTS)

PRECEDENCE = {
    Topic.COMPUTATION: Precedence(
        _USUAL_ORDER,
        must_agree_with_source=(Party.BASE, Party.BESIDE_WEIGHTS),
    ),
    # A base model lists all its end tokens, where a run knows only one.
    Topic.TOKENS: Precedence((*_CHOSEN, Party.TOKENIZER, Party.BASE, Party.SOURCE, *_LAST_RESORTS)),
    Topic.OTHER: Precedence(_USUAL_ORDER),
}


def ranked(claims: Sequence[Claim], key: str, topic: Topic) -> list[Decision]:
    """Every value that is claimed for a setting, the one that counts first."""
    return [
        Decision(claim.values[key], claim.origin)
        for party in PRECEDENCE[topic].order
        for claim in claims
        if claim.origin.party is party and key in claim.values
    ]


def is_chosen(decision: Decision) -> bool:
    """Whether a person decided it, now or when OUTPUT was written."""
    return decision.origin.party in _CHOSEN
