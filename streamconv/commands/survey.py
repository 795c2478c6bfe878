"""Everything that is settled about a conversion before a byte is written. As in `Source`, on first use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from streamconv.commands.options import CheckedOptions, flag_of
from streamconv.commands.record import RECORD, Record, digest
from streamconv.commands.source import Source
from streamconv.errors import InputError, Remedy, SettingError, SourceChangedError, UsageError
from streamconv.families import FAMILIES, Family
from streamconv.families.family import SCORE_HEAD, Question, Values
from streamconv.families.values import tokens
from streamconv.formats import hf_folder, json_file
from streamconv.memory import Budget
from streamconv.model import hf_config, lora, presets, rotary_signs
from streamconv.model.claims import Claim, Setting, check_settings, config_name
from streamconv.model.hf_config import Config
from streamconv.model.resolve import Evidence, OpenSettingsError, Resolved, resolve_settings
from streamconv.model.stored_model import StoredModel
from streamconv.model.tokens import as_list, check_size, settle_tokens
from streamconv.model.weights import Weights
from streamconv.plan import Ingredients, Plan, files_of, plan_folder
from streamconv.storage import File, is_folder, locations, open_file, open_if_present
from streamconv.tokenizer import Tokenizer, load_tokenizer
from streamconv.tokenizer.chat_template import read_templates

_NOT_IN_THE_RECORD = ("settings", "max_memory", "rope_layout")
_NAMES_IN_THE_RECORD = ("dtype", "preset")  # Of the other options it says only that they were given.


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


class Survey:
    def __init__(self, checkpoint: str, options: CheckedOptions, budget: Budget) -> None:
        self.source = Source(checkpoint, options, budget)
        self.options, self.budget = options, budget
        # What a folder that is being verified says of itself: what once overrode other sources, and the rest.
        self.recalled_overrides: Values = {}
        self.recalled: Sequence[Claim] = ()
        self.recalled_type: Setting | None = None
        self.tokenizer_in_output: str | None = None  # A folder whose tokenizer stays there.

    @contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """A file that is being rewritten looks damaged in all sorts of ways; name the real cause."""
        try:
            yield
        except InputError as error:
            if not isinstance(error, SourceChangedError):
                self.source.refuse_changed_files()
            raise

    @cached_property
    def _config_files(self) -> tuple[File, File | None] | None:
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
        if self._config_files is None:
            return None
        file, origin = (
            self._config_files[0],
            "--config" if self.options.is_set("config") else "--base's config.json",
        )
        return hf_config.parse_config(json_file.read_object(file, self.budget), file.name, origin)

    @cached_property
    def base_generation_config(self) -> Values:
        file = self._config_files and self._config_files[1]
        return json_file.read_object(file, self.budget) if file else {}

    def _model_types(self) -> list[Setting]:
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

    @cached_property
    def weights(self) -> Weights:
        self.source.factors  # A damaged file is named before its metadata is blamed.  # noqa: B018
        return self.source.match(self._model_types())

    @cached_property
    def model_type(self) -> Setting:
        return next(iter(self._model_types()), Setting(self.weights.family.model_type, "tensor names"))

    @cached_property
    def adapter(self) -> lora.Adapter | None:
        given = self.options.settings.get(lora.ALPHA)
        if not self.source.factors:
            if given:
                raise UsageError(f"{lora.ALPHA} is set, but {self.source.file.name} holds no LoRA tensors")
            return None
        recalled = self.recalled_overrides.get(lora.ALPHA)
        alpha = Setting(given, "--set") if given else Setting(recalled, RECORD) if recalled else None
        return lora.match_adapter(
            self.source.factors, self.weights, self.source.file.name, self.source.metadata, alpha
        )

    @cached_property
    def _diff_base(self) -> Weights | None:
        return self.source.diff_base(self.weights)

    @cached_property
    def signs(self) -> rotary_signs.RotarySigns | None:
        """A diff's own values say little, but its base has the same heads."""
        return rotary_signs.read_rotary_signs(self.trained_weights)

    @property
    def trained_weights(self) -> Weights:
        return self._diff_base or self.weights

    def _evidence(self) -> Evidence:
        family, metadata = self.weights.family, self.source.metadata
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
        related = issubclass(
            family, tuple(other for other in FAMILIES if other.model_type == metadata.model_type)
        )
        writer = next(
            (other for other in FAMILIES if other.model_type == metadata.model_type and related), family
        )
        facts = metadata.facts(family if family.model_type == metadata.model_type else writer)
        if metadata.value_model_differs and self.weights.has(SCORE_HEAD):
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

    @cached_property
    def _without_tokenizer(self) -> Resolved:
        try:
            return resolve_settings(self.weights, self._evidence())
        except OpenSettingsError as error:
            signs = None
            if "num_attention_heads" in error.keys:
                with suppress(InputError):
                    signs = self.signs
            if signs is None:
                raise
            hint = rotary_signs.describe_signs(self.trained_weights, signs)
            raise OpenSettingsError(self.weights, error.keys, error.why, hint) from None

    @cached_property
    def _loaded_tokenizer(self) -> Tokenizer | None:
        given, template = self.options.location("tokenizer"), self.options.location("chat_template")
        staying = self.tokenizer_in_output
        if not (given or staying):
            return None
        try:
            stays = bool(staying and (not given or locations.is_same_file(given, staying)))
            tokenizer = load_tokenizer(given or str(staying), self.budget, stays)
            check_size(tokenizer, self.weights.sizes.vocab, self.options.is_set("allow_small_tokenizer"))
        except InputError as error:
            if not given:
                error.add(
                    "That tokenizer would stay in OUTPUT; remove it, or replace it with --tokenizer and "
                    "--overwrite"
                )
            raise
        return tokenizer.with_templates(read_templates(template, self.budget)) if template else tokenizer

    @cached_property
    def _settled(self) -> tuple[Resolved, Tokenizer | None]:
        resolved = self._without_tokenizer
        try:
            base_ends = as_list(tokens(self.base_generation_config.get("eos_token_id")))
        except ValueError as rule:
            raise InputError(
                f"the base model's {hf_folder.GENERATION_CONFIG} has an eos_token_id that is not {rule}"
            ) from None
        return settle_tokens(self.weights, resolved, self._loaded_tokenizer, base_ends)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._settled[1]

    @property
    def settings(self) -> dict[str, Setting]:
        alpha = {lora.ALPHA: self.adapter.alpha} if self.adapter else {}
        return {
            "model_type": self.model_type,
            **reported(self.weights.family, self._settled[0].settings),
            **alpha,
        }

    @cached_property
    def ingredients(self) -> Ingredients:
        base, adapter, model = self._diff_base, self.adapter, self._settled[0].model
        if not self.options.is_set("no_weight_check"):
            rotary_signs.refuse_contradiction(self.trained_weights, model, self.signs)
        return Ingredients(model, self.weights, base, adapter)

    @cached_property
    def plan(self) -> Plan:
        return plan_folder(self.ingredients, self.options.dtype)

    def documents(self, plan: Plan) -> dict[str, dict[str, Any]]:
        model = self.ingredients.model
        return {
            hf_folder.CONFIG: hf_config.model_config(model, plan.main_dtype),
            hf_folder.GENERATION_CONFIG: hf_config.generation_config(model, self.base_generation_config),
            hf_folder.INDEX: plan.index(),
        }

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.tokenizer.files(self.ingredients.model.max_position_embeddings) if self.tokenizer else {}

    @cached_property
    def record(self) -> Record:
        file, base = self.source.file, self.source.base
        generation = json_file.serialize(self.documents(self.plan)[hf_folder.GENERATION_CONFIG])
        base_files = [base] if isinstance(base, File) else list(base.files.files.values()) if base else []
        options = {
            name: value if name in _NAMES_IN_THE_RECORD else True
            for name, value in sorted({"dtype": "keep", **self.options.given}.items())
            if value and name not in _NOT_IN_THE_RECORD
        }
        return Record(
            source={"name": locations.base_name(file.location), "size": file.size, "step": self.source.step},
            base={
                "name": locations.base_name(base_files[0].location),
                "size": sum(part.size for part in base_files),
            }
            if base
            else None,
            model_type=self.weights.family.model_type,
            settings=self.settings,
            options=options,
            sha256={
                name: digest(content)
                for name, content in sorted(
                    {hf_folder.GENERATION_CONFIG: generation, **self.tokenizer_files}.items()
                )
            },
        )

    @cached_property
    def small_files(self) -> dict[str, bytes]:
        documents = {
            name: json_file.serialize(document) for name, document in self.documents(self.plan).items()
        }
        return {**documents, **self.tokenizer_files, RECORD: self.record.content()}

    @property
    def inputs(self) -> list[str]:
        """The location of every file that the user gave."""
        files = [self.source.file, *files_of(self.plan.tensors), *filter(None, self._config_files or ())]
        named = [self.options.location(option) for option in ("metadata", "chat_template")]
        return [
            *(file.location for file in files),
            *filter(None, named),
            *(self.tokenizer.inputs if self.tokenizer else ()),
        ]

    def notes(self) -> Iterator[str]:
        preset, metadata, model = (
            self.options.given.get("preset"),
            self.source.metadata,
            self.ingredients.model,
        )
        if preset and metadata:
            for key, value in presets.preset_values(type(model), preset).items():
                setting = self._settled[0].settings[key]
                if setting.origin == metadata.name and setting.value != value:
                    yield f"{metadata.name} overrides the {key} of --preset {preset}; --set overrides both"
        if model.head == SCORE_HEAD and model.pad_token_id is None:
            yield (
                "without a padding token, transformers scores one text at a time; give --tokenizer, or "
                "--set pad_token_id=N"
            )
        yield from model.notes()
        for file in files_of(self.plan.tensors):
            if file.version is None:
                yield f"{file.name} has no ETag or date, so a change during the run cannot be noticed"
