"""Everything that is settled about a conversion before a byte is written. As in `Source`, on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from streamconv.commands.options import CheckedOptions
from streamconv.commands.source import Source
from streamconv.commands.statements import Statements, reported
from streamconv.errors import InputError, SettingError, SourceChangedError, UsageError
from streamconv.families.rules import SCORE_HEAD
from streamconv.families.values import tokens
from streamconv.formats import hf_folder, json_file
from streamconv.memory import Budget
from streamconv.plan import Ingredients, Plan, files_of, plan_folder
from streamconv.record import RECORD, Record, digest
from streamconv.settings import hf_config, presets
from streamconv.settings.claims import Setting
from streamconv.settings.resolve import OpenHeadCountError, Resolved, resolve_settings
from streamconv.settings.tokens import as_list, check_size, settle_tokens
from streamconv.storage import File, locations
from streamconv.tokenizer import Tokenizer, load_tokenizer
from streamconv.tokenizer.chat_template import read_templates
from streamconv.weights import lora, rotary_signs
from streamconv.weights.matching import Weights

_NOT_IN_THE_RECORD = ("settings", "max_memory", "rope_layout")
_NAMES_IN_THE_RECORD = ("dtype", "preset")  # Of the other options it says only that they were given.


class Survey:
    def __init__(self, checkpoint: str, options: CheckedOptions, budget: Budget) -> None:
        self.source = Source(checkpoint, options, budget)
        self.options, self.budget = options, budget
        self.statements = Statements(self.source, options, budget)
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
    def weights(self) -> Weights:
        self.source.factors  # A damaged file is named before its metadata is blamed.  # noqa: B018
        return self.source.match(self.statements.model_types())

    @cached_property
    def model_type(self) -> Setting:
        return next(
            iter(self.statements.model_types()), Setting(self.weights.family.model_type, "tensor names")
        )

    @cached_property
    def adapter(self) -> lora.Adapter | None:
        given = self.options.settings.get(lora.ALPHA)
        if not self.source.factors:
            if given:
                raise UsageError(f"{lora.ALPHA} is set, but {self.source.file.name} holds no LoRA tensors")
            return None
        recalled = self.statements.recalled_overrides.get(lora.ALPHA)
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

    @cached_property
    def _without_tokenizer(self) -> Resolved:
        try:
            return resolve_settings(self.weights, self.statements.evidence(self.weights))
        except OpenHeadCountError as error:
            signs = None
            with suppress(InputError):
                signs = self.signs
            if signs is None:
                raise
            hint = f"{rotary_signs.describe_signs(self.trained_weights, signs)}. {error.hint}"
            raise SettingError(error.problem, *error.remedies, hint=hint) from None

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
            base_ends = as_list(tokens(self.statements.generation_config.get("eos_token_id")))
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
            hf_folder.GENERATION_CONFIG: hf_config.generation_config(
                model, self.statements.generation_config
            ),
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
        files = [
            self.source.file,
            *files_of(self.plan.tensors),
            *filter(None, self.statements.config_files or ()),
        ]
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
