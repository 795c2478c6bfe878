"""What the user, the run and the base model each say of a checkpoint's settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from streamconv.commands.options import CheckedOptions, flag_of
from streamconv.commands.source import Source
from streamconv.errors import Remedy, SettingError, UsageError
from streamconv.families import FAMILIES, Family
from streamconv.families.family import Question, Values
from streamconv.families.rules import SCORE_HEAD
from streamconv.formats import hf_folder, json_file
from streamconv.memory import Budget
from streamconv.record import RECORD
from streamconv.settings import hf_config, presets
from streamconv.settings.claims import Claim, Setting, check_settings, config_name
from streamconv.settings.hf_config import Config
from streamconv.settings.resolve import Evidence
from streamconv.sources.stored_model import StoredModel
from streamconv.storage import File, is_folder, locations, open_file, open_if_present
from streamconv.weights import lora
from streamconv.weights.matching import Weights


def user_claims(family: Family, options: CheckedOptions) -> list[Claim]:
    given = {
        "--set": {key: value for key, value in options.settings.items() if key != lora.ALPHA},
        flag_of("rope_layout"): {"rope_layout": options.given["rope_layout"]}
        if options.is_set("rope_layout")
        else {},
    }
    try:
        return [Claim(flag, check_settings(family, values)) for flag, values in given.items()]
    except ValueError as error:
        raise UsageError(str(error)) from None


def reported(family: Family, settings: dict[str, Setting]) -> dict[str, Setting]:
    """Under the names in config.json, and in the order of the family's fields."""
    return {config_name(family, key): settings[key] for key in family.specs() if key in settings}


class Statements:
    def __init__(self, source: Source, options: CheckedOptions, budget: Budget) -> None:
        self.source, self.options, self.budget = source, options, budget
        # What a folder that is being verified says of itself: what once overrode other sources, and the rest.
        self.recalled_overrides: Values = {}
        self.recalled: Sequence[Claim] = ()
        self.recalled_type: Setting | None = None

    @cached_property
    def config_files(self) -> tuple[File, File | None] | None:
        """The base model's config, and its generation config."""
        given = self.options.location("config")
        if given and not is_folder(given):
            return open_file(given), None
        base = None if given else self.source.base
        folder = given or (base.files.folder.location if isinstance(base, StoredModel) else None)
        if folder is None:
            return None
        config, generation = (
            locations.child(folder, name) for name in (hf_folder.CONFIG, hf_folder.GENERATION_CONFIG)
        )
        return open_file(config), open_if_present(generation)

    @cached_property
    def _config(self) -> Config | None:
        if self.config_files is None:
            return None
        file, origin = (
            self.config_files[0],
            "--config" if self.options.is_set("config") else "--base's config.json",
        )
        return hf_config.parse_config(json_file.read_object(file, self.budget), file.name, origin)

    @cached_property
    def generation_config(self) -> Values:
        file = self.config_files and self.config_files[1]
        return json_file.read_object(file, self.budget) if file else {}

    def model_types(self) -> list[Setting]:
        """Each statement of the family, the one that counts first."""
        typed = self.options.settings.get("model_type", self.recalled_overrides.get("model_type"))
        known = list(dict.fromkeys(family.model_type for family in FAMILIES))
        if typed is not None:
            if str(typed).strip().lower() not in known:
                raise UsageError(f"model_type is {typed!r}, but must be one of {', '.join(known)}")
            return [Setting(str(typed).strip().lower(), "--set")]
        metadata, config, preset = self.source.metadata, self._config, self.options.given.get("preset")
        run = Setting(metadata.model_type, metadata.name) if metadata and metadata.model_type else None
        base = Setting(config.model_type, config.origin) if config and config.model_type else None
        if run and base and run.value != base.value:
            raise SettingError(
                f"the run and its base model disagree: model_type is {run.value} ({run.origin}) or "
                f"{base.value[:80]} ({base.origin})",
                *(Remedy({"model_type": side.value}) for side in (run, base) if side.value in known),
            )
        named = Setting(presets.model_type_in(preset), f"--preset {preset}") if preset else None
        return [stated for stated in (run, base, named, self.recalled_type) if stated and stated.value]

    def evidence(self, weights: Weights) -> Evidence:
        family, metadata = weights.family, self.source.metadata
        recalled = {key: value for key, value in self.recalled_overrides.items() if key in family.specs()}
        evidence = Evidence(
            overrides=[*user_claims(family, self.options), Claim(RECORD, recalled)],
            base=self._config.claims(family) if self._config else (),
            preset=self.options.given.get("preset"),
            recalled=self.recalled,
        )
        if metadata is None or metadata.model_type is None:
            return evidence
        # --set model_type may name a relative of the family whose trainer wrote the metadata.
        writers = (other for other in (family, *FAMILIES) if other.model_type == metadata.model_type)
        facts = metadata.facts(next((other for other in writers if issubclass(family, other)), family))
        if metadata.value_model_differs and weights.has(SCORE_HEAD):
            unusual = [
                key
                for key, spec in family.specs().items()
                if spec.changes_logits and facts.stated.get(key, spec.default) != spec.default
            ]
            why = f"{metadata.name} describes only PPO's policy, whose config is not this value model's"
            return replace(evidence, also_open=unusual, why_open=why)
        questions = {
            key: Question(f"{metadata.name} {asked.problem}", asked.remedies, asked.hint)
            for key, asked in facts.questions.items()
        }
        run = [Claim(metadata.name, facts.stated), Claim("fixed in the trainer", facts.implied)]
        return replace(evidence, run=run, questions=questions, why_open=f"{metadata.name} does not say")
