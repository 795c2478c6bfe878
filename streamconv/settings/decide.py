"""Whose word counts: the order of the parties, and which claims are dropped.

Each file's reader assigns its claims to a party, and the modules that decide a key ask here for the ranking.

Take a run that was trained from a Mistral, and converted with --base and --set rms_norm_eps=1e-6:

    party       rms_norm_eps   rope_theta   context   eos_token_id
    user        1e-6
    source      1e-5           10000        8192
    base        1e-5           1000000      32768     [2, 7]
    run's ids                                         2

The user decides eps, the source the context, and the base EOS. On theta the source comes first too, but theta
shapes what the model computes, so the base must agree. It does not, and the command stops and names both.

The shapes come before all of this: a claim that contradicts them is an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from streamconv.basics.errors import InputError
from streamconv.families.matching import Weights
from streamconv.families.rules import LM_HEAD
from streamconv.families.train_script import Values
from streamconv.settings.facts import (
    ARCHITECTURES,
    BOS,
    CONTEXT,
    EOS,
    HEAD_KEYS,
    LAYOUT,
    LAYOUT_OF_BASE,
    PAD,
    TIED,
    WINDOW,
    Claim,
    Decision,
    Doubt,
    Origin,
    Party,
    as_list,
)
from streamconv.tokenizer import Tokenizer

# The first party that gives a value decides. Within a party, the earlier claim does.
_ORDER = (Party.USER, Party.TOKENIZER, Party.SOURCE, Party.BASE, Party.RUN_IDS, Party.PRESET, Party.DEFAULT)


def ranked(claims: Sequence[Claim], key: str) -> list[Decision]:
    """Every value that is claimed for a setting, the one that counts first."""
    return [
        Decision(claim.values[key], claim.origin)
        for party in _ORDER
        for claim in claims
        if claim.origin.party is party and key in claim.values
    ]


def outranks(one: Origin, other: Origin) -> bool:
    return _ORDER.index(one.party) < _ORDER.index(other.party)


def is_chosen(decision: Decision) -> bool:
    return decision.origin.party is Party.USER


def must_agree(winner: Decision, other: Decision) -> bool:
    """Whether a difference between the two stops the command, for a setting that changes the logits."""
    return winner.origin.party is Party.SOURCE and other.origin.party in (Party.SOURCE, Party.BASE)


def admitted(claims: Sequence[Claim], weights: Weights) -> list[Claim]:
    """The claims, less what they cannot know of these weights."""
    typed = {key for claim in claims if claim.origin.party is Party.USER for key in claim.values}
    if typed.intersection(HEAD_KEYS):
        typed.update(HEAD_KEYS)
    kept = []
    for claim in claims:
        party = claim.origin.party
        if party in (Party.BASE, Party.PRESET):
            claim = _of_a_relative(claim.without(typed), weights)
        if party in (Party.SOURCE, Party.BASE, Party.RUN_IDS):
            claim = replace(claim, values=without_mistaken_tokens(claim.values, weights))
        # A stored head shows that training untied the model, unless the source itself says that it is tied.
        says_it_is_tied = party is Party.SOURCE and claim.values.get(TIED)
        if weights.has(LM_HEAD) and party is not Party.USER and not says_it_is_tied:
            claim = claim.without([TIED])
        kept.append(claim)
    return [*_after_training(kept), *_doubt_about_layout(kept)]


def _of_a_relative(claim: Claim, weights: Weights) -> Claim:
    """Training may have added tokens to a base model's, and put another head on it."""
    may_differ = claim.origin.party is Party.PRESET or claim.values.get("vocab_size", 0) < weights.sizes.vocab
    return claim.without([ARCHITECTURES, "vocab_size"] if may_differ else [ARCHITECTURES])


def without_mistaken_tokens(values: Values, weights: Weights) -> Values:
    """Files often hold ids that nobody chose, such as the defaults of the trainer's config class."""
    bos, eos, pad = (values.get(key) for key in (BOS, EOS, PAD))
    mistaken = [BOS, EOS] if (bos, eos) in weights.family.unlikely_tokens(weights.sizes.vocab) else []
    if isinstance(pad, int) and pad >= weights.sizes.vocab:  # It was never given a row.
        mistaken.append(PAD)
    return {key: value for key, value in values.items() if key not in mistaken}


def _after_training(claims: list[Claim]) -> list[Claim]:
    """No trainer has a sliding window, so `to-easylm` cuts the context to it.

    A run on texts of just that length gets the base's context back. One on longer texts has lost the window.
    """
    of_source = [claim for claim in claims if claim.origin.party is Party.SOURCE]
    of_base = [claim for claim in claims if claim.origin.party is Party.BASE]
    contexts, windows = ranked(of_source, CONTEXT), ranked(claims, WINDOW)
    if not (contexts and windows and windows[0].value and isinstance(contexts[0].value, int)):
        return claims
    context, (window, origin) = contexts[0].value, windows[0]
    base_context = next((other.value for other in ranked(of_base, CONTEXT)), None)
    if context == window and isinstance(base_context, int) and base_context > window:
        return [claim.without([CONTEXT]) if claim in of_source else claim for claim in claims]
    if context > window and origin.party not in (Party.USER, Party.SOURCE):
        return [
            Claim(Origin(Party.SOURCE, "trained past its window"), {WINDOW: None}),
            *_without(claims, WINDOW),
        ]
    return claims


def _without(claims: list[Claim], key: str) -> list[Claim]:
    return [claim.without([key]) for claim in claims]


def _doubt_about_layout(claims: list[Claim]) -> list[Claim]:
    """A base checkpoint's rotary layout says how that file is stored, and not how the source is."""
    doubt = Doubt(
        "the base has the half rotary layout, and nothing states that of SOURCE",
        (
            ("half", "if SOURCE was made from this very file"),
            ("interleaved", "if from another copy of the model"),
        ),
    )
    return [
        Claim(Origin(Party.DEFAULT, origin.label), {LAYOUT: doubt})
        for layout, origin in ranked(claims, LAYOUT_OF_BASE)[:1]
        if layout == "half"
    ]


def refuse_relabelled_layout(claims: Sequence[Claim], trusted: Sequence[Claim]) -> None:
    """Refuse a --rope-layout that contradicts `trusted`, the claims that show how the checkpoint is stored.

    From a folder, --rope-layout chooses the layout, so users may expect that from a checkpoint too.
    """
    for typed in filter(is_chosen, ranked(claims, LAYOUT)[:1]):
        for layout, origin in ranked(trusted, LAYOUT):
            if origin.party is Party.SOURCE and isinstance(layout, str) and layout != typed.value:
                raise InputError(
                    f"SOURCE is stored in the {layout} layout ({origin.label}). {typed.origin.label} says "
                    "how a checkpoint is stored, and does not reorder it. To change the layout, convert to a "
                    "folder and import that. If SOURCE's files are wrong, move them away"
                )


def tokenizer_origin(lies_beside_sources_config: bool) -> Origin:
    """A folder is to behave as its source did, so its own tokenizer only fills the gaps in its config."""
    return Origin(Party.SOURCE if lies_beside_sources_config else Party.TOKENIZER, "tokenizer")


def ends_with(tokenizer: Tokenizer, claims: Sequence[Claim]) -> list[int]:
    """A tokenizer adds to the end tokens, as generation must stop at each that ended a text in training."""
    roles = tokenizer.roles

    def stated_by(party: Party) -> list[int]:
        """An id that is no special token here comes from another vocabulary."""
        stated = (claim.values.get(EOS) for claim in claims if claim.origin.party is party)
        return [id for value in stated for id in as_list(value) if id in tokenizer.special.values()]

    # Early configs list these two as ends by mistake. But <|endoftext|> is an end, whatever else it is.
    mistaken = {roles.get("bos_token"), roles.get("unk_token")} - {tokenizer.special.get("<|endoftext|>")}
    listed = [*tokenizer.listed_ends, *stated_by(Party.BASE)]
    return [
        *as_list(roles.get("eos_token")),
        *(id for id in listed if id not in mistaken and 0 <= id < tokenizer.size),
        *stated_by(Party.SOURCE),
        *stated_by(Party.RUN_IDS),
        *tokenizer.turn_ends,
    ]
