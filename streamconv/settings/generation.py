"""generation_config.json, which is carried over. It changes only where the user or a tokenizer says so."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from streamconv.basics.errors import InputError
from streamconv.families import values
from streamconv.families.matching import Weights
from streamconv.families.train_script import Values
from streamconv.settings.decide import mistaken_tokens, replaces_in_generation
from streamconv.settings.facts import EOS, PAD, SAMPLING, TOKEN_KEYS, Fact, Rank, Settings
from streamconv.storage import locations

# What transformers takes for generating from a config.json. A full test holds this against its own list.
_LISTED = """
    assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind
    bad_words_ids begin_suppress_tokens cache_config cache_implementation compile_config constraints
    continuous_batching_config decoder_start_token_id disable_compile diversity_penalty dola_layers
    early_stopping encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id guidance_scale
    is_assistant length_penalty low_memory max_cache_len max_matching_ngram_size max_time min_length
    min_new_tokens num_assistant_tokens num_assistant_tokens_schedule num_beam_groups num_return_sequences
    output_logits output_scores penalty_alpha prefill_chunk_size prompt_lookup_num_tokens
    remove_invalid_values renormalize_logits return_dict_in_generate sequence_bias speculation_type
    stop_strings suppress_tokens target_lookbehind token_healing top_h use_mtp watermarking_config
"""
GENERATION_KEYS = frozenset([*SAMPLING, *_LISTED.split()])
_OF_BOTH_FILES = ("use_cache", "output_attentions", "output_hidden_states")
# With this key, transformers 4 may build the generation config anew from config.json.
_REBUILT = "_from_model_config"
_NEEDS_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class Generation(NamedTuple):
    """A model's way of generating, from its own file or from its config.json."""

    name: str  # For messages.
    option: str | None  # "base" or "config", unless it is SOURCE's own.
    document: Values
    location: str | None = None  # Of its own file.

    @property
    def rank(self) -> Rank:
        return Rank.BASE if self.option else Rank.SOURCE

    def facts(self, weights: Weights) -> list[Fact]:
        """It has a say only in the end tokens."""
        try:
            ends = values.tokens(_without_mistaken_tokens(self.document, weights).get(EOS))
        except ValueError as rule:
            raise InputError(f"{self.name} has an {EOS} that is not {rule}") from None
        origin = f"--{self.option}: " * bool(self.option) + locations.base_name(self.name)
        return [] if ends in (None, []) else [Fact(EOS, ends, self.rank, origin, self.option)]

    @property
    def follows_config(self) -> bool:
        return bool(self.document.get(_REBUILT))


def _without_mistaken_tokens(document: Values, weights: Weights) -> dict[str, Any]:
    mistaken = mistaken_tokens(document, weights)
    return {key: value for key, value in document.items() if key not in mistaken}


def generation_keys(config: Values) -> dict[str, Any]:
    keys = {*GENERATION_KEYS, *TOKEN_KEYS, *_OF_BOTH_FILES}
    return {key: value for key, value in config.items() if key in keys and value is not None}


def _carried(generations: Sequence[Generation]) -> Generation | None:
    """The first that says more than token ids, or else the first."""
    telling = [each for each in generations if not GENERATION_KEYS.isdisjoint(each.document)]
    return next(iter([*telling, *generations]), None)


def generation_config(
    generations: Sequence[Generation], settings: Settings, weights: Weights
) -> dict[str, Any]:
    carried = _carried(generations)
    config = _without_mistaken_tokens(carried.document, weights) if carried else {}
    config.pop(_REBUILT, None)
    if config.get(PAD) == -1:  # Early LLaMA configs wrote this for "none", and transformers refuses it.
        del config[PAD]
    for key in config.keys() & TOKEN_KEYS:
        with suppress(ValueError):  # Ids that were saved as "2" or 2.0 become numbers, as in config.json.
            config[key] = values.tokens(config[key])
    for key in (*TOKEN_KEYS, *SAMPLING):
        fact = settings.get(key)
        if fact and (
            config.get(key) is None or (carried and replaces_in_generation(fact, config[key], carried.rank))
        ):
            config[key] = fact.value
            if fact.value is None:
                del config[key]
    return config


def notes_on_generation(config: Values, generations: Sequence[Generation], settings: Settings) -> list[str]:
    carried = _carried(generations)
    notes, before = [], carried.document if carried else config
    changes = [
        f"{key} is {json.dumps(config.get(key))} in place of {json.dumps(before.get(key))}"
        for key in {**before, **config}
        if key != _REBUILT and json.dumps(config.get(key)) != json.dumps(before.get(key))
    ]
    if carried and carried is not generations[0]:
        notes.append(f"{generations[0].name} sets no way of generating, so that of {carried.name} is taken")
    if carried and changes:
        notes.append(f"the generation config is that of {carried.name}, except that {', '.join(changes)}")
    idle = [key for key in _NEEDS_SAMPLING if key in settings and key in config]
    if idle and not config.get("do_sample"):
        notes.append(
            f"transformers ignores {', '.join(idle)} unless it samples; add --set do_sample=true --overwrite"
        )
    return notes
