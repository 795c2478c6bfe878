"""Everything that is settled about a Hugging Face folder before it is written as a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from streamconv.checking.compare import Pair, differences
from streamconv.commands.options import CheckedOptions
from streamconv.commands.statements import reported, user_claims
from streamconv.errors import InputError, SourceChangedError, safe_text
from streamconv.families.family import Model, Trainer
from streamconv.families.rules import EMBEDDING, LM_HEAD
from streamconv.formats import json_file
from streamconv.formats.hf_folder import ModelFolder
from streamconv.formats.layout import Entry
from streamconv.memory import Budget
from streamconv.plan import Ingredients, Plan, Tensor, plan_checkpoint
from streamconv.settings.claims import Setting
from streamconv.settings.resolve import Resolved, settled
from streamconv.sources.stored_model import StoredModel
from streamconv.storage import locations
from streamconv.weights import rotary_signs

_TIED = "tie_word_embeddings"


class Import:
    def __init__(
        self, source: str, output: str, options: CheckedOptions, budget: Budget, streaming: bool = True
    ) -> None:
        self.stored = StoredModel(source, budget)
        self.config_location = f"{output}.json"
        self._options, self._budget, self._streaming = options, budget, streaming

    @cached_property
    def signs(self) -> rotary_signs.RotarySigns | None:
        return rotary_signs.read_rotary_signs(self.stored.weights)

    @cached_property
    def _resolved(self) -> Resolved:
        stored = self.stored
        overrides = user_claims(stored.family, self._options)
        resolved = stored.resolve(overrides)
        tying = Setting(stored.is_tied, stored.config.origin)
        if _TIED in overrides[0].values:
            tying = Setting(overrides[0].values[_TIED], "--set")
        elif stored.is_tied and stored.family.unties_for_training:
            tying = Setting(False, "default, with the embedding again as lm_head")
        if tying.value and not any(rule.role == LM_HEAD and rule.optional for rule in stored.family.rules):
            raise InputError(f"{stored.family.title}'s trainer cannot run a model whose embeddings are tied")
        return settled(stored.weights, resolved.settings | {_TIED: tying})

    @cached_property
    def model(self) -> Model:
        return self._resolved.model.for_training()

    @property
    def settings(self) -> dict[str, Setting]:
        settings = {
            key: setting
            if getattr(self.model, key) == setting.value
            else Setting(getattr(self.model, key), "for the trainer")
            for key, setting in self._resolved.settings.items()
        }
        family = self.stored.family
        return {
            "model_type": Setting(family.model_type, self.stored.config.origin),
            **reported(family, settings),
        }

    @cached_property
    def plan(self) -> Plan:
        if not self._options.is_set("no_weight_check"):
            rotary_signs.refuse_contradiction(self.stored.weights, self.model, self.signs)
        return plan_checkpoint(
            Ingredients(self.model, self.stored.weights), self._options.dtype, self._streaming
        )

    def refuse_to_drop_a_head(self) -> None:
        """Where the embedding stands in for a stored lm_head, the two must be the same."""
        head, embedding = self.stored.stored_head, self.stored.weights.stored[EMBEDDING, None]
        if (
            head is None
            or not (self.stored.is_tied or self.model.tie_word_embeddings)
            or head.view == embedding.view
        ):
            return
        pair = Pair(Tensor(Entry(head.name, head.view.dtype, head.shape), (embedding,)), head)
        with closing(differences([pair], self._budget, lambda _: None)) as found:
            if next(found, None):
                who = self.stored.config.name if self.stored.is_tied else "--set"
                raise InputError(
                    f"{who} ties the embeddings, but the stored {head.name} differs from them and would "
                    "be lost"
                )

    def refuse_changed_files(self) -> None:
        def outline(folder: ModelFolder) -> object:
            return {
                name: replace(array, file=self.stored.config_file) for name, array in folder.arrays.items()
            }

        if outline(ModelFolder(self.stored.files.folder.location, self._budget)) != outline(
            self.stored.files
        ):
            raise SourceChangedError.of(self.stored.name)

    @property
    def small_files(self) -> dict[str, bytes]:
        return {locations.base_name(self.config_location): json_file.serialize(self.model.trainer_config())}

    @property
    def trainers(self) -> list[Trainer]:
        return self.model.trainers(safe_text(self.config_location))

    def notes(self) -> Iterator[str]:
        context = self.model.max_position_embeddings
        if context < self._resolved.model.max_position_embeddings:
            yield (
                f"no trainer has a sliding window, so the context is cut to the window's {context:,}, "
                "within which they agree"
            )
