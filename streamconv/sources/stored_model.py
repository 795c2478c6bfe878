"""A Hugging Face folder as a model: its family, its settings and its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from streamconv.errors import InputError
from streamconv.families import FAMILIES, Family
from streamconv.families.rules import EMBEDDING, LM_HEAD, SCORE_HEAD
from streamconv.formats.hf_folder import CONFIG, ModelFolder
from streamconv.formats.json_file import read_object
from streamconv.memory import Budget
from streamconv.settings.claims import Claim
from streamconv.settings.hf_config import parse_config
from streamconv.settings.resolve import Evidence, Resolved, resolve_settings
from streamconv.views import Weight
from streamconv.weights.matching import HF, Weights, match_weights
from streamconv.weights.recognize import families_called


class StoredModel:
    def __init__(self, location: str, budget: Budget, origin: str = CONFIG) -> None:
        self.files = ModelFolder(location, budget)
        self.name = self.files.folder.name
        self.config_file = self.files.folder.open(CONFIG)
        self.config = parse_config(read_object(self.config_file, budget), self.config_file.name, origin)
        model_type = self.config.model_type or FAMILIES[0].model_type
        self.family: Family = families_called(
            model_type, f"{self.config.name} has the model_type {model_type[:80]}"
        )[0]
        self.claims = self.config.claims(self.family)
        self.buffers = {
            name: array for name, array in self.files.arrays.items() if name.endswith(self.family.hf_buffers)
        }

    def _match(self, family: Family) -> Weights:
        arrays = {name: array for name, array in self.files.arrays.items() if name not in self.buffers}
        return match_weights(family, HF, arrays, self.name)

    @cached_property
    def is_tied(self) -> bool:
        key = "tie_word_embeddings"
        is_reward_model = any(
            rule.hf in self.files.arrays for rule in self.family.rules if rule.role == SCORE_HEAD
        )
        return not is_reward_model and next(
            (claim.values[key] for claim in self.claims if key in claim.values), False
        )

    def weights_as(self, family: Family, with_tied_head: bool) -> Weights:
        """As transformers would load them: where the config ties the head, it is the embedding."""
        weights = self._match(family)
        stored = {
            place: weight
            for place, weight in weights.stored.items()
            if not (self.is_tied and place[0] == LM_HEAD)
        }
        if not self.is_tied and not (weights.has(LM_HEAD) or weights.has(SCORE_HEAD)):
            raise InputError(f"{self.name} lacks lm_head.weight, and its config does not tie the embeddings")
        tied = {(LM_HEAD, None): stored[EMBEDDING, None]} if self.is_tied and with_tied_head else {}
        return replace(weights, stored=stored | tied)

    @cached_property
    def weights(self) -> Weights:
        return self.weights_as(self.family, with_tied_head=True)

    @property
    def stored_head(self) -> Weight | None:
        """There may be one even where the config ties it."""
        return self._match(self.family).stored.get((LM_HEAD, None))

    def resolve(self, overrides: Sequence[Claim] = ()) -> Resolved:
        """Tying is left to the caller, as `weights` always has a head."""
        untied = ["tie_word_embeddings", "architectures"]
        own = [claim.without(untied) for claim in self.claims]
        given = [claim.without(untied[:1]) for claim in overrides]
        # In its own folder a config outranks what the family's trainer would have fixed.
        evidence = Evidence(given, own, why_open=f"{self.config.name} does not say", if_run_misfits="")
        return resolve_settings(self.weights, evidence)
