"""A conversion, settled from top to bottom before a byte is written.

    open_source   SOURCE                     -> Source      arrays, and facts about the settings
    open_inputs   with --base and --config   -> Inputs
    combine                                  -> Recipe      what each tensor is made of
    settle        for a Target               -> Conversion  the settings, the plan and every small file

`convert` and `to-easylm` write a `Conversion`, and `inspect` describes it. Any source can become any target.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError, Remedy, SettingError, UsageError
from streamconv.basics.memory import Budget
from streamconv.conversion.laying_out import Conversion, Format, Target, lay_out
from streamconv.engine.compare import Pair, differences
from streamconv.engine.plan import Tensor
from streamconv.families import Family
from streamconv.families.family import Model
from streamconv.families.matching import EASYLM, Weights
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD
from streamconv.formats.layout import Entry
from streamconv.settings.asking import settled_model
from streamconv.settings.decide import decide
from streamconv.settings.facts import (
    ALPHA,
    EOS,
    LAYOUT,
    PAD,
    SAMPLING,
    TIED,
    TOKEN_KEYS,
    VOCAB_SIZE,
    Fact,
    Rank,
    Settings,
    as_list,
    as_typed,
)
from streamconv.settings.options import CheckedOptions
from streamconv.settings.questions import refuse_unanswered
from streamconv.sources.companions import choose_tokenizer, tokenizer_for_trainers
from streamconv.sources.inputs import Inputs
from streamconv.tokenizer import Tokenizer
from streamconv.weights import rotary_pattern
from streamconv.weights.embedding_signs import refuse_foreign_tokenizer
from streamconv.weights.recipe import Recipe


def settle(inputs: Inputs, recipe: Recipe, target: Target) -> Conversion:
    """Decide the settings, hold them against the weights, and plan every file."""
    refuse_idle_options(inputs.options, inputs, recipe, target)
    refuse_unanswered(inputs.questions(recipe), inputs.options)
    tokenizer, notes = (
        choose_tokenizer(inputs, recipe, target.location) if target.is_model_folder else (None, [])
    )
    settings = decide_settings(inputs, recipe, target, tokenizer)
    model = settled_model(
        settings,
        recipe.weights,
        lambda: rotary_pattern.describe_pattern(recipe.trained, recipe.rotary_pattern),
    )
    refuse_misfits(inputs, recipe, settings, model, tokenizer)
    if target.format is not Format.CHECKPOINT:
        refuse_what_transformers_cannot_do(settings, recipe.weights.family)
    elif not recipe.is_from_trainer and (reason := model.why_unloadable()):
        raise InputError(f"no trainer could load this model: {reason}")
    else:
        tokenizer, notes = tokenizer_for_trainers(inputs, model.vocab_size)

    if tokenizer and PAD in settings:
        is_of_a_reward_model = model.head == SCORE_HEAD and model.pad_token_id in tokenizer.special.values()
        if settings[PAD].is_typed or is_of_a_reward_model:
            tokenizer = tokenizer.with_padding(model.pad_token_id)
    dtype = inputs.options.cast_to or default_dtype(recipe, target)
    conversion = lay_out(inputs, recipe, target, settings, model, tokenizer, dtype)
    return replace(
        conversion, notes=[*notes, *conversion.notes], leaves_tokenizer=tokenizer is None and bool(notes)
    )


def decide_settings(inputs: Inputs, recipe: Recipe, target: Target, tokenizer: Tokenizer | None) -> Settings:
    """What the inputs say of each setting, which may be a doubt."""
    facts = [*inputs.facts(recipe.weights.family), *recipe.facts]
    if target.is_model_folder:
        facts += [fact for generation in inputs.generations for fact in generation.facts(recipe.weights)]
    # With another template, SOURCE's tokenizer may end its turns otherwise than SOURCE's config says.
    is_own = inputs.tokenizer_holder is inputs.source and not inputs.options.chat_template
    return decide(
        facts,
        recipe.weights,
        from_trainer=recipe.is_from_trainer,
        for_trainer=target.format is Format.CHECKPOINT,
        tokenizer=tokenizer,
        tokenizer_is_own=is_own and not inputs.source.is_adapter,
    )


def default_dtype(recipe: Recipe, target: Target) -> DType | None:
    """None lets each tensor keep its own. In 16 bits, a merge would round away much of what was learned."""
    return DType.F32 if recipe.adapter_naming and target.format is not Format.ADAPTER else None


def flags_for_a_folder(options: CheckedOptions) -> list[str]:
    """Those of the given flags that shape files which only a model's folder has."""
    flags = {"--tokenizer": options.tokenizer, "--chat-template": options.chat_template}
    sampling = [f"--set {key}" for key in SAMPLING if key in options.settings]
    return [flag for flag, value in flags.items() if value] + sampling


def refuse_idle_options(options: CheckedOptions, inputs: Inputs, recipe: Recipe, target: Target) -> None:
    source, vocab = inputs.source, recipe.weights.sizes.vocab
    has_layout = target.format is Format.CHECKPOINT or EASYLM in (source.naming, recipe.trained.naming)
    if not has_layout and (options.rope_layout or LAYOUT in options.settings):
        raise UsageError(
            f"the rotary layout is a choice only for a checkpoint, and {source.name} is a folder"
        )
    if ALPHA in options.settings and not source.adapter:
        raise UsageError(f"{ALPHA} is set, but {source.name} holds no LoRA tensors")
    if options.settings.get(VOCAB_SIZE, vocab) != vocab and target.format is Format.ADAPTER:
        raise UsageError(f"an adapter alone cannot change its base's {VOCAB_SIZE}; leave out --adapter")
    if not target.is_model_folder and (idle := flags_for_a_folder(options)):
        raise UsageError(f"{idle[0]} applies only to a Hugging Face model, not to a checkpoint or an adapter")


def refuse_misfits(
    inputs: Inputs, recipe: Recipe, settings: Settings, model: Model, tokenizer: Tokenizer | None
) -> None:
    """Settings, or a tokenizer from elsewhere, that do not go with these weights."""
    options, eos = inputs.options, settings[EOS]
    refuse_untied_head(recipe.weights, settings[TIED], inputs.budget)
    for key in settings.keys() & TOKEN_KEYS:
        if (largest := max(as_list(settings[key].value), default=0)) >= model.vocab_size:
            raise SettingError(
                f"{key} {largest} ({settings[key].origin}) is outside the vocabulary of {model.vocab_size}",
                Remedy({key: "N"}),
            )
    if not options.no_weight_check:
        rotary_pattern.refuse_contradiction(recipe.trained, model, recipe.rotary_pattern)
    if tokenizer is None:
        return
    is_given = options.chat_template or inputs.tokenizer_holder is None
    if is_given and tokenizer.has_unknown_turn_end and not eos.is_typed:
        ids = ",".join([*map(str, as_list(eos.value)), "ID"])
        raise SettingError(
            "streamconv cannot tell which token ends the model's turn in this chat template, and generation "
            "would run on past the answer",
            Remedy({EOS: f"'[{ids}]'"}, "with the id of the token that the template writes after an answer"),
        )
    if inputs.tokenizer_holder is not inputs.source and not options.no_weight_check:
        place = EMBEDDING, None
        refuse_foreign_tokenizer(recipe.replacements.get(place) or recipe.trained.stored[place], tokenizer)


def refuse_untied_head(weights: Weights, tying: Fact, budget: Budget) -> None:
    """Where the embedding is to stand in for a head that is stored too, the two must be the same."""
    head, embedding = (weights.stored.get((role, None)) for role in (LM_HEAD, EMBEDDING))
    is_tied = tying.value or tying.rank is Rank.FOR_TRAINING  # An import unties it by copying the embedding.
    if not (is_tied and head and embedding) or head.view == embedding.view:
        return
    pair = Pair(Tensor(Entry(head.name, head.view.dtype, head.shape), (embedding,)), head)
    with closing(differences([pair], budget, lambda _: None)) as found:
        if next(found, None):
            raise SettingError(
                f"the embeddings are said to be tied, but the stored {head.name} differs from them and would "
                "be lost",
                Remedy({TIED: "false"}, "to keep that head"),
            )


def refuse_what_transformers_cannot_do(settings: Settings, family: Family) -> None:
    for key, fixed in family.config_keys.fixed.items():
        if settings[key].value != fixed:
            raise SettingError(
                f"{key} is {as_typed(settings[key].value)} ({settings[key].origin}), but transformers has no "
                f"such setting for {family.title} and always uses {as_typed(fixed)}, so the logits would "
                "differ",
                Remedy({key: as_typed(fixed)}, "to accept that"),
            )
