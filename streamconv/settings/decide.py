"""Every rule by which a setting is decided.

Take a run that was trained from a Mistral, and is converted with --base and --set rms_norm_eps=1e-6. Its
flags and files give these facts:

    rank        from                 rms_norm_eps   rope_theta   context   eos_token_id
    USER        --set                1e-6
    RUN         metadata.pkl         1e-5           10000        8192
    BASE        base's config.json   1e-5           1000000      32768     [2, 7]
    INHERITED   metadata.pkl                                               2

In each column the highest fact wins. So the user decides eps, the run decides the context, and the base
decides EOS. The run is highest on theta too, but theta shapes what the model computes, so there the base has
to agree. It does not, so theta is a `Doubt`, and the command stops and names both values.

`decide` goes through these steps, and the functions below it stand in the same order:

    1. drop the facts that cannot be about these weights, such as the base's head
    2. refuse a fact that contradicts the shapes
    3. add what follows from a fact, what the tokenizer says, and the defaults
    4. take the highest fact for each key. Of two with one rank, the one that `gather` lists first wins
    5. apply the rules of the head, of a reward model's padding, and of an import for training
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families import Family
from streamconv.families.family import NoDefault
from streamconv.families.matching import MAX_AXIS, Weights
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD, Role
from streamconv.families.train_script import Values
from streamconv.settings import asking, presets
from streamconv.settings.asking import family_of
from streamconv.settings.checks import contradiction, head_settings
from streamconv.settings.facts import (
    ARCHITECTURES,
    BOS,
    CONTEXT,
    EOS,
    HEAD_KEYS,
    LAYOUT,
    MODEL_TYPE,
    OF_NO_FAMILY,
    PAD,
    SAMPLING,
    TIED,
    TOKEN_KEYS,
    VOCAB_SIZE,
    WINDOW,
    Doubt,
    Fact,
    FactReader,
    Rank,
    Settings,
    as_list,
    as_typed,
    facts_of,
)
from streamconv.settings.options import CheckedOptions
from streamconv.settings.typed import typed_facts
from streamconv.tokenizer import Tokenizer

_ORDER = (
    Rank.USER,
    Rank.SHAPES,
    Rank.FOR_TRAINING,
    Rank.TOKENIZER,
    Rank.RUN,
    Rank.SOURCE,
    Rank.OWN_TOKENIZER,
    Rank.BASE,
    Rank.INHERITED,
    Rank.PRESET,
    Rank.ASSUMED,
    Rank.DEFAULT,
)
OF_SOURCE = (Rank.RUN, Rank.SOURCE)
_IN_FILES = (*OF_SOURCE, Rank.BASE, Rank.PRESET)
_STATED = (Rank.USER, *_IN_FILES)
FROM_SHAPES = "tensor shapes"
_MEANT_FOR_PADDING = re.compile(r"(?i)(?<![a-z])pad(?![a-z])")


def ranked(facts: Sequence[Fact], key: str, ranks: Sequence[Rank] = _ORDER) -> list[Fact]:
    """The facts about one key, the highest first."""
    return [fact for rank in ranks for fact in facts if fact.key == key and fact.rank is rank]


def highest(facts: Sequence[Fact], key: str, ranks: Sequence[Rank] = _ORDER) -> Fact | None:
    return next(iter(ranked(facts, key, ranks)), None)


def outranks(one: Rank, other: Rank) -> bool:
    return _ORDER.index(one) < _ORDER.index(other)


def gather(
    family: Family | None,
    options: CheckedOptions,
    source: FactReader,
    base: FactReader | None,
    config: FactReader | None,
) -> list[Fact]:
    """All that the flags and the files say. --config takes the place of the base's files."""
    of_base = base(family) if base else []
    if config:
        of_base = [fact for fact in of_base if fact.key == LAYOUT]
    of_base.sort(key=lambda fact: _ORDER.index(fact.rank))
    return [
        *typed_facts(options, family),
        *source(family),
        *(of_a_relative(fact, "config") for fact in (config(family) if config else ())),
        *(of_a_relative(fact, "base")._replace(origin=f"--base: {fact.origin}") for fact in of_base),
        *(presets.preset_facts(options.preset, family) if options.preset else ()),
    ]


def of_a_relative(fact: Fact, option: str) -> Fact:
    """What another model's files say of that model is only the base's word on this one."""
    return fact._replace(rank=Rank.BASE if fact.rank in OF_SOURCE else fact.rank, option=option)


def decide_family(facts: Sequence[Fact]) -> Fact | None:
    """Where two files name related families, the more special one wins: a LLaMA trainer trains Mistrals."""
    decided = highest(facts, MODEL_TYPE)
    if decided is None or decided.is_typed:
        return decided
    for other in ranked(facts, MODEL_TYPE)[1:]:
        if is_trained_as(family_of(decided), family_of(other)):
            continue
        if is_trained_as(family_of(other), family_of(decided)):
            decided = other
        elif _must_agree(decided, other):
            doubt = _dispute(MODEL_TYPE, decided, other)
            raise asking.about({MODEL_TYPE: doubt})
    family_of(decided)  # Refuses a family that we do not convert.
    return decided


def is_trained_as(family: Family, other: Family) -> bool:
    return other.model_type in (family.model_type, *(script.model_type for script in family.training.scripts))


def decide_vocabulary(facts: Sequence[Fact], weights: Weights) -> Fact:
    """The one shape that a setting may change, and only upwards."""
    rows, typed = weights.sizes.vocab, highest(facts, VOCAB_SIZE, [Rank.USER])
    if typed and not rows <= typed.value <= MAX_AXIS:
        raise InputError(
            f"{VOCAB_SIZE} is {typed.value} ({typed.origin}), but the tensors have {rows}. "
            f"A vocabulary is never cut, and can grow to at most {MAX_AXIS:,}"
        )
    return typed or Fact(VOCAB_SIZE, rows, Rank.SHAPES, FROM_SHAPES)


def decide(
    facts: Sequence[Fact],
    weights: Weights,
    *,
    from_trainer: bool = False,
    for_trainer: bool = False,
    tokenizer: Tokenizer | None = None,
    tokenizer_is_own: bool = False,
) -> Settings:
    """The settings in the order in which they are shown. What the facts leave open is a `Doubt`.

    `from_trainer` says that EasyLM saved these weights, and `for_trainer` that they become a checkpoint.
    """
    family, vocab = weights.family, decide_vocabulary(facts, weights)
    facts = _about_these_weights(facts, weights, vocab.value)
    facts = _with_window_as_trained(list(_with_layout_of_source(facts, from_trainer)))
    _refuse_misfits(facts, weights)
    if from_trainer:
        _refuse_relabelled_layout(facts, for_trainer)
    facts += [*_following_from_heads(facts, weights), *_defaults(weights)]
    if tokenizer:  # A folder is to behave as it did, so its own tokenizer only fills the gaps in its config.
        rank = Rank.OWN_TOKENIZER if tokenizer_is_own else Rank.TOKENIZER
        facts += facts_of(_token_ids(tokenizer, facts), rank, "tokenizer", "tokenizer")

    named = [fact for fact in ranked(facts, MODEL_TYPE) if fact.value == family.model_type]
    named.append(Fact(MODEL_TYPE, family.model_type, Rank.SHAPES, "tensor names"))
    settings = {MODEL_TYPE: named[0], **{key: _winner(facts, key, family) for key in family.specs()}}
    settings[ARCHITECTURES] = _head(facts, weights)
    if settings[ARCHITECTURES].value == [_class_with(SCORE_HEAD, family)]:
        settings[TIED] = Fact(TIED, False, Rank.SHAPES, FROM_SHAPES)
        no_padding = Fact(PAD, None, Rank.DEFAULT, "default")
        settings[PAD] = _reward_padding(facts, settings[EOS], tokenizer, from_trainer) or no_padding
    else:
        settings[TIED] = _tying(facts, weights)
    if settings[PAD].rank is Rank.DEFAULT and settings[PAD].value is None:
        del settings[PAD]
    if for_trainer and not from_trainer:
        settings |= _changes_for_training(settings, family)
    return settings | {key: fact for key in OF_NO_FAMILY if (fact := highest(facts, key))}


def _about_these_weights(facts: Sequence[Fact], weights: Weights, vocab: int) -> list[Fact]:
    typed = {fact.key for fact in facts if fact.is_typed}
    if typed.intersection(HEAD_KEYS):
        typed.update(HEAD_KEYS)
    mistaken = {rank: mistaken_tokens(_values_of(facts, rank), weights) for rank in _ORDER}
    embedding = weights.stored.get((EMBEDDING, None))  # Under an adapter it has the base's own rows.

    def counts(fact: Fact) -> bool:
        is_of_relative = fact.rank in (Rank.BASE, Rank.PRESET)
        if fact.is_typed or fact.rank is Rank.SHAPES:
            return True
        if is_of_relative and fact.key in (*typed, ARCHITECTURES):  # Training may have changed the head.
            return False
        if fact.key == VOCAB_SIZE:
            # Training, an adapter or this command may have resized it. Any other size stays, to be refused.
            is_earlier = is_of_relative and (fact.rank is Rank.PRESET or fact.value < weights.sizes.vocab)
            return not (is_earlier or fact.value in (vocab, embedding and embedding.shape[0]))
        if fact.key == TIED and weights.has(LM_HEAD):  # Only SOURCE can know that a stored head is a copy.
            return fact.rank in OF_SOURCE and bool(fact.value)
        return (fact.key, fact.value) not in mistaken[fact.rank].items()

    return list(filter(counts, facts))


def _values_of(facts: Sequence[Fact], rank: Rank) -> dict[str, Any]:
    return {fact.key: fact.value for fact in reversed(facts) if fact.rank is rank}


def mistaken_tokens(stated: Values, weights: Weights) -> dict[str, Any]:
    """Files often hold ids that nobody chose, such as the defaults of the trainer's config class."""
    bos, eos, pad = (stated.get(key) for key in TOKEN_KEYS)
    mistaken = (
        {BOS: bos, EOS: eos} if (bos, eos) in weights.family.unlikely_tokens(weights.sizes.vocab) else {}
    )
    if isinstance(pad, int) and pad >= weights.sizes.vocab:  # It was never given a row.
        mistaken[PAD] = pad
    return mistaken


def _with_layout_of_source(facts: Sequence[Fact], from_trainer: bool) -> Iterator[Fact]:
    """A base checkpoint's rotary layout says how that file is stored, and not how SOURCE is."""
    doubt = Doubt(
        "the base has the half rotary layout, and nothing states that of SOURCE",
        (
            ("half", "if SOURCE was made from this very file"),
            ("interleaved", "if from another copy of the model"),
        ),
    )
    for fact in facts:
        if (fact.key, fact.option) != (LAYOUT, "base"):
            yield fact
        elif fact.value == "half" and from_trainer:
            yield fact._replace(value=doubt, rank=Rank.ASSUMED)


def _with_window_as_trained(facts: list[Fact]) -> list[Fact]:
    """No trainer has a sliding window, so `to-easylm` cuts the context to it.

    A run on texts of just that length gets the base's context back. One on longer texts has lost the window.
    """
    context, window = highest(facts, CONTEXT, OF_SOURCE), highest(facts, WINDOW)
    if not (context and window and window.value and isinstance(context.value, int)):
        return facts
    of_base = highest(facts, CONTEXT, [Rank.BASE])
    if of_base and isinstance(of_base.value, int) and context.value == window.value < of_base.value:
        return [fact for fact in facts if not (fact.key == CONTEXT and fact.rank in OF_SOURCE)]
    if context.value > window.value and outranks(Rank.SOURCE, window.rank):
        others = [fact for fact in facts if fact.key != WINDOW]
        return [*others, Fact(WINDOW, None, Rank.SOURCE, "trained past its window")]
    return facts


def _refuse_misfits(facts: Sequence[Fact], weights: Weights) -> None:
    sized = (*weights.family.settings_in_shapes(weights.sizes), *HEAD_KEYS)
    # A typed vocabulary may be larger than the stored one.
    facts = [fact for fact in facts if fact.key in sized and not (fact.is_typed and fact.key == VOCAB_SIZE)]
    for fact in facts:
        if reason := contradiction(weights.family, _values_of(facts, fact.rank), weights.sizes):
            error = InputError(f"{fact.origin} does not fit these weights: {reason}")
            if fact.rank is Rank.PRESET:
                error.add(presets.suggestion(weights) or "Use --config or --set")
            elif fact.rank is Rank.RUN:
                error.add("It seems to be from another model; pass --no-metadata to ignore it")
            raise error


def _refuse_relabelled_layout(facts: Sequence[Fact], for_trainer: bool) -> None:
    """From a folder, --rope-layout chooses the layout, so users may expect that from a checkpoint too.

    On the way to a folder it may correct the metadata, which can be from a fork that we do not know.
    """
    typed = highest(facts, LAYOUT, [Rank.USER])
    for stored in ranked(facts, LAYOUT, OF_SOURCE if for_trainer else [Rank.SOURCE]):
        if typed and isinstance(stored.value, str) and stored.value != typed.value:
            raise InputError(
                f"SOURCE is stored in the {stored.value} layout ({stored.origin}). {typed.origin} says "
                "how a checkpoint is stored, and does not reorder it. To change the layout, convert to a "
                "folder and import that. If SOURCE's files are wrong, move them away"
            )


def _following_from_heads(facts: Sequence[Fact], weights: Weights) -> Iterator[Fact]:
    """Any one of the three head settings fixes the other two."""
    for fact in facts:
        if fact.key in HEAD_KEYS:
            origin = f"follows from {weights.family.config_name(fact.key)}"
            derived = head_settings({fact.key: fact.value}, weights.sizes)
            yield from facts_of(derived, fact.rank, origin, fact.option)


def _defaults(weights: Weights) -> list[Fact]:
    family, sizes, scripts = weights.family, weights.sizes, weights.family.training.scripts
    # A value that is the usual default anyway is shown as that.
    fixed_by_all = {
        key: value
        for key, value in scripts[0].fixes.items()
        if all(script.fixes.get(key) == value and key not in script.reads for script in scripts)
        and family.specs()[key].default != value
    }
    in_place_of_none = {NoDefault.MUST_BE_GIVEN: Doubt(), NoDefault.LEFT_OUT: None}
    usual = {key: in_place_of_none.get(spec.default, spec.default) for key, spec in family.specs().items()}
    unsafe = {key: Doubt(reason) for key, reason in family.unsafe_defaults(sizes).items()}
    return [
        *facts_of(family.settings_in_shapes(sizes), Rank.SHAPES, FROM_SHAPES),
        *facts_of(fixed_by_all, Rank.DEFAULT, f"fixed in {family.title}'s trainer"),
        *facts_of({**usual, **family.defaults_for(sizes), **unsafe}, Rank.DEFAULT, "default"),
    ]


def _token_ids(tokenizer: Tokenizer, facts: Sequence[Fact]) -> dict[str, object]:
    """A tokenizer adds to the end tokens, as generation must stop at each that ended a text in training."""
    roles = tokenizer.roles

    def ends_stated_by(*ranks: Rank) -> list[int]:
        """An id that is no special token here comes from another vocabulary."""
        stated = (id for fact in ranked(facts, EOS, ranks) for id in as_list(fact.value))
        return [id for id in stated if id in tokenizer.special.values()]

    # Early configs list these two as ends by mistake. But <|endoftext|> is an end, whatever else it is.
    mistaken = {roles.get("bos_token"), roles.get("unk_token")} - {tokenizer.special.get("<|endoftext|>")}
    listed = [*tokenizer.listed_ends, *ends_stated_by(Rank.BASE)]
    ends = [
        *as_list(roles.get("eos_token")),
        *(id for id in listed if id not in mistaken and 0 <= id < tokenizer.size),
        *ends_stated_by(Rank.SOURCE, Rank.INHERITED),
        *tokenizer.turn_ends,
    ]
    ids: dict[str, object] = {BOS: roles["bos_token"]} if "bos_token" in roles else {}
    if ends or "eos_token" in roles:
        ids[EOS] = _one_or_several(ends)
    if any(fact.value is not None for fact in ranked(facts, PAD)) and roles.get("pad_token") is not None:
        ids[PAD] = roles["pad_token"]
    return ids


def _one_or_several(ids: Sequence[int]) -> int | list[int] | None:
    unique = list(dict.fromkeys(ids))
    return unique if len(unique) > 1 else next(iter(unique), None)


def _winner(facts: Sequence[Fact], key: str, family: Family) -> Fact:
    winner, *others = ranked(facts, key)
    for other in others:
        if isinstance(winner.value, Doubt) or isinstance(other.value, Doubt) or other.value == winner.value:
            continue
        if key == EOS and other.rank is winner.rank:  # A generation config often lists more than config.json.
            winner = winner._replace(value=_one_or_several([*as_list(winner.value), *as_list(other.value)]))
        elif family.specs()[key].shapes_logits and _must_agree(winner, other):
            return winner._replace(value=_dispute(family.config_name(key), winner, other))
    return winner


def _must_agree(winner: Fact, other: Fact) -> bool:
    """Whether a difference stops the command, in a setting that changes what the model computes."""
    return winner.rank in OF_SOURCE and other.rank in (*OF_SOURCE, Rank.BASE)


def _dispute(name: str, own: Fact, other: Fact) -> Doubt:
    sides = " or ".join(f"{as_typed(side.value)} ({side.origin})" for side in (own, other))
    candidates = (own.value, "to keep what SOURCE says"), (other.value, "for the other")
    return Doubt(f"the files disagree about the model: {name} is {sides}", candidates, is_dispute=True)


def _class_with(head: Role, family: Family) -> str | None:
    return next((name for name, role in family.heads().items() if role == head), None)


def _head(facts: Sequence[Fact], weights: Weights) -> Fact:
    """Which of transformers' classes the model becomes."""
    heads = weights.family.heads()
    stored = [name for name, role in heads.items() if weights.has(role)] or [next(iter(heads))]
    of_shapes = Fact(ARCHITECTURES, stored, Rank.SHAPES, FROM_SHAPES)
    for fact in ranked(facts, ARCHITECTURES, _STATED):
        meant = [name for name in heads if name.lower().endswith(fact.value[0].lower())]
        if len(meant) == 1 and meant[0] in stored:
            return fact._replace(value=meant) if len(stored) > 1 else of_shapes
        # A config may name the class that it was saved from, such as LlamaModel, and still load.
        if fact.is_typed:
            lacks = f"there is no {weights.name_of(heads[meant[0]])}, so " if meant else ""
            raise InputError(f"{fact.origin} asks for a {fact.value[0]}, but {lacks}this is a {stored[0]}")
    if len(stored) == 1:
        return of_shapes
    reason = "the model has both a language head and a score head, and transformers can load only one"
    return of_shapes._replace(value=Doubt(reason, tuple(([name], "") for name in stored)))


def _tying(facts: Sequence[Fact], weights: Weights) -> Fact:
    """A stored head that is said to be tied has yet to be compared with the embedding."""
    is_usually_tied = weights.family.anatomy.tied_unless_stored
    typed, untied_by_adapter = (highest(facts, TIED, [rank]) for rank in (Rank.USER, Rank.SHAPES))
    in_files = highest(facts, TIED, _IN_FILES)
    has_head = weights.has(LM_HEAD) or not weights.stored  # An adapter that is written alone has no weights.
    without_flags = in_files or Fact(TIED, is_usually_tied and not has_head, Rank.SHAPES, FROM_SHAPES)

    if not (has_head or without_flags.value or (typed and typed.value)):
        cause = "the file may be cut short" if weights.is_checkpoint else "it was saved without its head"
        raise SettingError(
            f"the model is missing {weights.name_of(LM_HEAD)}. Either its embeddings are tied, which nothing "
            f"states, or {cause}",
            Remedy({TIED: "true"}, "if it was trained with tied embeddings"),
        )
    if untied_by_adapter and typed and typed.value:
        raise InputError(f"{TIED} cannot be true, as the adapter makes the head differ from the embedding")
    if untied_by_adapter and is_usually_tied and not typed:
        reason = (
            f"the adapter makes the head differ from the embedding. transformers can load an untied "
            f"{weights.family.title}, but mlx-lm fails on it, and llama.cpp, vLLM and SGLang ignore its head"
        )
        return untied_by_adapter._replace(value=Doubt(reason, ((False, "to accept that"),)))
    return typed or untied_by_adapter or without_flags


def _reward_padding(
    facts: Sequence[Fact], eos: Fact, tokenizer: Tokenizer | None, from_trainer: bool
) -> Fact | None:
    """transformers scores the last token that is not padding, and EasyLM the last of all, which is EOS.

    So a model from EasyLM must not pad with EOS. One that transformers trained keeps its padding, even EOS.
    """

    def of_tokenizer(*ids: int | None) -> list[Fact]:
        return [Fact(PAD, id, Rank.TOKENIZER, "tokenizer", "tokenizer") for id in ids]

    ends, stated = as_list(eos.value), ranked(facts, PAD)
    its_own = of_tokenizer(tokenizer.roles.get("pad_token")) if tokenizer else []
    known = [fact for fact in (*stated, *its_own) if fact.value is not None or fact.is_typed]
    if known and not from_trainer:
        return known[0]
    if stated[0].is_typed:
        if stated[0].value in ends or (tokenizer and stated[0].value not in tokenizer.special.values()):
            raise InputError(
                f"a reward model's {PAD} must be one of the tokenizer's special tokens, and not EOS"
            )
        return stated[0]
    if tokenizer is None:
        return next((fact for fact in stated if fact.value not in (None, *ends)), None)
    named_so = [id for text, id in tokenizer.special.items() if _MEANT_FOR_PADDING.search(text)]
    candidates = [
        *its_own,
        *(fact for fact in stated if fact.value in tokenizer.special.values()),
        *of_tokenizer(tokenizer.roles.get("unk_token"), *named_so),
    ]
    for fact in candidates:
        if fact.value not in (None, *ends):
            return fact
    raise SettingError(
        "a reward model needs a padding token other than EOS, and its tokenizer has neither one nor an "
        "unknown token",
        Remedy({PAD: "N"}, "with the id of a special token that texts never end in"),
    )


def _changes_for_training(settings: Settings, family: Family) -> Settings:
    tied, context, changes = settings[TIED], settings[CONTEXT], Settings()
    if tied.value is True and family.training.unties and not tied.is_typed:
        changes[TIED] = Fact(TIED, False, Rank.FOR_TRAINING, "default, with the embedding again as lm_head")
    window = settings[WINDOW].value if WINDOW in settings else None
    if isinstance(window, int) and isinstance(context.value, int) and window < context.value:
        changes[CONTEXT] = (
            context
            if context.is_typed
            else Fact(CONTEXT, window, Rank.FOR_TRAINING, "cut to the sliding window")
        )
    return changes


def replaces_in_generation(fact: Fact, stated: Any, rank: Rank) -> bool:
    """Whether a decided setting replaces what a generation config of this rank has stated for that key."""
    if fact.is_typed or fact.key in SAMPLING:
        return True
    # A further end token does no harm, so a list that has all of ours stays.
    has_ours = fact.key == EOS and set(as_list(fact.value)) <= set(as_list(stated))
    return outranks(fact.rank, rank) and not has_ours
