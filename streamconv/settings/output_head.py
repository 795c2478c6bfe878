"""Which head a model has on top of its layers, and whether that head is the embedding."""

from __future__ import annotations

from collections.abc import Sequence

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families.matching import Weights
from streamconv.families.rules import LM_HEAD
from streamconv.settings.decide import is_chosen, ranked
from streamconv.settings.facts import ARCHITECTURES, FROM_SHAPES, TIED, Claim, Decision


def decide_architecture(weights: Weights, claims: Sequence[Claim]) -> Decision:
    heads = weights.family.heads()
    stored = [name for name, role in heads.items() if weights.has(role)] or [next(iter(heads))]
    for claimed in ranked(claims, ARCHITECTURES):
        meant = [name for name in heads if name.lower().endswith(claimed.value[0].lower())]
        if len(meant) == 1 and meant[0] in stored:
            return Decision(meant, claimed.origin if len(stored) > 1 else FROM_SHAPES)
        # A config may name the class that it was saved from, such as LlamaModel, and still load.
        if is_chosen(claimed):
            lacks = f"there is no {weights.name_of(heads[meant[0]])}, so " if meant else ""
            raise InputError(
                f"{claimed.origin.label} asks for a {claimed.value[0]}, but {lacks}this is a {stored[0]}"
            )
    if len(stored) > 1:
        raise SettingError(
            "the model has both a language head and a score head, and transformers can load only one",
            *(Remedy({ARCHITECTURES: name}) for name in stored),
        )
    return Decision(stored, FROM_SHAPES)


def decide_tying(weights: Weights, claims: Sequence[Claim]) -> Decision:
    """A stored head that is said to be tied has yet to be compared with the embedding."""
    opinions = ranked(claims, TIED)
    first = opinions[0] if opinions else None
    if weights.has(LM_HEAD) or not weights.stored:
        return first or Decision(False, FROM_SHAPES)
    if first and first.value:
        return first
    # A tied model may be untied on purpose, and then gets its embedding again as the head.
    stated = next((opinion for opinion in opinions if not is_chosen(opinion)), None)
    if stated.value if stated else weights.family.anatomy.tied_unless_stored:
        return first or Decision(True, FROM_SHAPES)
    cause = "the file may be cut short" if weights.is_checkpoint else "it was saved without its head"
    raise SettingError(
        f"the model is missing {weights.name_of(LM_HEAD)}. Either its embeddings are tied, which nothing "
        f"states, or {cause}",
        Remedy({TIED: "true"}, "if it was trained with tied embeddings"),
    )
