"""The size of the vocabulary: the one shape that a setting may change, and only upwards."""

from __future__ import annotations

from collections.abc import Sequence

from streamconv.basics.errors import InputError
from streamconv.families.matching import MAX_AXIS
from streamconv.settings.decide import is_chosen, ranked
from streamconv.settings.facts import FROM_SHAPES, VOCAB_SIZE, Claim, Decision, Party


def decide_vocabulary(stored: int, claims: Sequence[Claim]) -> tuple[Decision, list[Claim]]:
    """Also gives the claims without the grown size, which the stored weights would contradict."""
    chosen = next(filter(is_chosen, ranked(claims, VOCAB_SIZE)), None)
    if chosen is None or chosen.value == stored:
        return Decision(stored, FROM_SHAPES), list(claims)
    if not stored < chosen.value <= MAX_AXIS:
        raise InputError(
            f"{VOCAB_SIZE} is {chosen.value} ({chosen.origin.label}), but the tensors have {stored}. "
            f"A vocabulary is never cut, and can grow to at most {MAX_AXIS:,}"
        )

    def is_of_the_result(claim: Claim) -> bool:
        return (
            claim.origin.party in (Party.USER, Party.DEFAULT) or claim.values.get(VOCAB_SIZE) == chosen.value
        )

    return chosen, [claim.without([VOCAB_SIZE]) if is_of_the_result(claim) else claim for claim in claims]
