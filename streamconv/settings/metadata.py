"""metadata.pkl: `{step, variant, flags, FAMILY_config}`, which the trainer saves beside a checkpoint.

Only the config gives settings: in 2023, `flags` and `variant` held 7B's defaults whatever was trained.
But the config also holds every key of a JSON that the trainer was given, whether it read the key or not.
So we first tell which script wrote the file, and then believe only the keys that this script reads.
A key that the script declares, and that we do not use, is asked about.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from streamconv.basics.errors import InputError, safe_text
from streamconv.basics.sizes import MIB
from streamconv.families import Family, relative_of
from streamconv.families.train_script import TrainScript, Values
from streamconv.formats.pickle_data import read_pickle
from streamconv.formats.signatures import bad_download
from streamconv.settings.checks import check_constants, check_settings, checks_of, every_setting_name
from streamconv.settings.facts import (
    ARCHITECTURES,
    HEAD_KEYS,
    TOKEN_KEYS,
    WINDOW,
    Doubt,
    Fact,
    Rank,
    as_typed,
    facts_of,
    family_named,
)
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.settings.other_keys import TRAINERS_NAMES, unread_trainer_keys
from streamconv.settings.questions import Question

MAX_METADATA_BYTES = 1 * MIB  # EasyLM's is 8 KB.

_IGNORE_IT = "Pass --no-metadata to ignore it"
_IN_EVERY_CONFIG = (".hidden_size", ".n_embd", ".base_model")
_SAME_TYPE = {"video_llama": "llama"}
# If all three are present they came from the JSON of `to-easylm`, and do not identify the trainer.
_KEYS_OF_OUR_JSON = {"theta", "use_scaled_rope", "use_hf_rotary_emb"}


class _Consumed(dict[str, Any]):
    """A config that remembers which of its keys were looked up."""

    def __init__(self, config: Values) -> None:
        super().__init__(config)
        self.used: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.used.add(key)
        return super().get(key, default)


@dataclass(frozen=True)
class Metadata:
    name: str
    step: int | None = None
    model_type: str | None = None
    config: Values = field(default_factory=dict)
    flags: Values = field(default_factory=dict)  # The script's command line, with its defaults.
    saved_at: float | None = None  # The file's time, if it was found beside the checkpoint.

    @property
    def base_location(self) -> str | None:
        """The checkpoint that the run began from, as the trainer's machine knew it."""
        loaded = self.flags.get("load_checkpoint")
        return loaded.rpartition("::")[2][:500] if isinstance(loaded, str) else None

    @property
    def tokenizer_location(self) -> str | None:
        """As the trainer's machine knew it: a path, or a name on the Hub."""
        given = (self.flags.get(flag) for flag in ("tokenizer", "tokenizer.vocab_file", "tokenizer.name"))
        return next((each[:500] for each in given if isinstance(each, str) and each), None)

    @property
    def _describes_only_the_policy(self) -> bool:
        """Tulu's PPO trainer saves a value model too, whose config may be another."""
        return any(
            self.flags.get(f"{verb}_llama_config_policy") != self.flags.get(f"{verb}_llama_config_reward")
            for verb in ("load", "update")
            if isinstance(self.flags.get(f"{verb}_llama_config_policy"), str)
        )

    def unread_keys(self, family: Family) -> list[Question]:
        trained = relative_of(family, self.model_type)
        script = self._writer(trained)
        if self.model_type is None:
            return []
        config = _Consumed(self.config)
        self._read(trained, script, config)
        for key, spec in trained.specs().items():
            # The shapes show the sizes, and a value that the script uses anyway changes nothing.
            if not spec.shapes_logits or key in HEAD_KEYS or self.config.get(key) == script.fixes.get(key):
                config.used.add(key)
        unread = {key: self.config[key] for key in self._own_keys(family) if key not in config.used}
        return unread_trainer_keys(unread, self.config, family, self.name)

    def _own_keys(self, family: Family) -> list[str]:
        """The config's keys less what a JSON brought in. Most scripts have a flag for each of their own."""
        groups = {flag.partition(".")[0] for flag in self.flags if flag.endswith(_IN_EVERY_CONFIG)}
        updates = " ".join(str(value) for flag, value in self.flags.items() if flag.startswith("update_"))
        typed = set(re.findall(r"\w+", updates))  # As in --update_llama_config="dict(key=1)".
        declared = typed | {flag.partition(".")[2] for flag in self.flags if flag.partition(".")[0] in groups}
        loaded = [
            str(value) for flag, value in self.flags.items() if re.fullmatch(r"load_\w+_config\w*", flag)
        ]
        has_json = RECORD_KEY in self.config or any("::" in name for name in loaded)
        if groups and (has_json or not loaded):
            return [key for key in self.config if key in declared]
        # A fork's preset may add keys, and some scripts list none. Only ours are then taken for harmless.
        ours = {*(every_setting_name() if has_json else checks_of(family)), *TRAINERS_NAMES}
        return [key for key in self.config if key in declared or key not in ours]

    def _read(self, trained: Family, script: TrainScript, config: Values) -> dict[str, Any]:
        """The settings that the script takes from its config, and doubts about those that it ignores."""
        with self._faults_reported():
            check_constants(trained, config)
            read = check_settings(trained, script.read(config, self.flags))
            return read | (self._doubts(trained, script, read, config) if script.has_unknown_forks else {})

    @contextmanager
    def _faults_reported(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self.name}: {error}. {_IGNORE_IT}") from None

    def facts(self, family: Family | None, has_score_head: bool = False) -> list[Fact]:
        named = family_named(self.model_type, Rank.RUN, self.name)
        if family is None or self.model_type is None:
            return named
        trained, specs = relative_of(family, self.model_type), family.specs()
        script = self._writer(trained)
        read = self._read(trained, script, self.config)
        fixed = {key: value for key, value in script.fixes.items() if key not in read}
        # The token ids are seldom those that the run's tokenizer used. A window came in with a base's JSON.
        inherited = {key: read.pop(key) for key in TOKEN_KEYS if key in read}
        if WINDOW in specs and WINDOW in self.config:
            with self._faults_reported():
                inherited |= check_settings(family, {WINDOW: self.config[WINDOW]})
        facts = [
            *facts_of(read, Rank.RUN, self.name),
            *facts_of(fixed, Rank.RUN, "fixed in the trainer"),
            *facts_of(inherited, Rank.INHERITED, self.name),
        ]
        facts = [fact for fact in facts if fact.key in specs and fact.key != ARCHITECTURES]
        if has_score_head and self._describes_only_the_policy:
            doubt = Doubt(f"{self.name} describes only PPO's policy, not its value model")
            facts = [
                Fact(key, doubt, Rank.ASSUMED, self.name)
                for key, value, *_ in facts
                if specs[key].shapes_logits and value != specs[key].default
            ]
        return named + facts

    def _writer(self, family: Family) -> TrainScript:
        keys = set(self.config)
        if keys >= _KEYS_OF_OUR_JSON:
            keys -= _KEYS_OF_OUR_JSON
        scripts = [script for script in family.training.scripts if script.model_type == family.model_type]
        # Flags are the surer sign, as no JSON can add to them.
        for names in (set(self.flags), keys):
            for script in scripts:
                if names.intersection(script.marks):
                    return script
        return scripts[-1]

    def _doubts(self, family: Family, script: TrainScript, read: Values, config: Values) -> dict[str, Any]:
        """Settings that the script ignores, and that an unknown fork of it may have read."""
        doubts = {}
        for reading in (family.read_trainer_keys(config), family.read_config(config)):
            for key, written in check_settings(family, reading).items():
                if key in read or script.fixes.get(key, written) == written:
                    continue
                doubts[key] = Doubt(
                    f"{self.name} has {key} {as_typed(written)}. {script.name} ignores that and trains with "
                    f"{as_typed(script.fixes[key])}, while some of its forks use it. The files do not say "
                    "which of them ran",
                    ((script.fixes[key], "for upstream"), (written, "for such a fork")),
                    "If unsure, try both, and keep the one to which `streamconv score` gives the lower loss",
                )
        return doubts


def parse_metadata(content: bytes, name: str, saved_at: float | None = None) -> Metadata:
    name = safe_text(name)
    if problem_and_remedy := bad_download(content):
        raise InputError(f"{name} is {problem_and_remedy}. Or pass --no-metadata to ignore it")
    try:
        document = read_pickle(content)
    except ValueError as error:
        raise InputError(f"{name} is not a whole pickle ({str(error)[:200]}). {_IGNORE_IT}") from None
    if document is None:
        return Metadata(name)
    if not isinstance(document, dict):
        raise InputError(f"{name} is not EasyLM's metadata. {_IGNORE_IT}")
    step = document["step"] if type(document.get("step")) is int else None
    flags = document["variant"] if isinstance(document.get("variant"), dict) else {}
    key = next(
        (key for key in ("llama_config", *document) if key.endswith("_config") and key in document), None
    )
    if key is None:
        return Metadata(name, step, flags=flags, saved_at=saved_at)
    config = document[key]
    if not isinstance(config, dict):
        raise InputError(f"{name} has a {key[:80]} that cannot be read. {_IGNORE_IT}")
    # Some forks keep the name llama_config for another family.
    stated = config.get("model_type") if key == "llama_config" else None
    model_type = (stated if isinstance(stated, str) and stated else key.removesuffix("_config")).lower()[:80]
    return Metadata(name, step, _SAME_TYPE.get(model_type, model_type), config, flags, saved_at)
