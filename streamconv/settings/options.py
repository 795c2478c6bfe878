"""The options of the commands, for the Python functions and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, NamedTuple, TypedDict

import numpy as np

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import UsageError
from streamconv.basics.sizes import parse_size
from streamconv.settings.checks import every_setting_name, unknown_setting
from streamconv.settings.facts import OF_NO_FAMILY
from streamconv.settings.presets import preset_name
from streamconv.storage import locations
from streamconv.storage.locations import Location

DTYPES = {"keep": None, "bf16": DType.BF16, "fp16": DType.F16, "fp32": DType.F32}

OptionCheck = Callable[
    [Any, str], Any
]  # Takes a value and its flag, and returns the value in its one proper form.


def _plain(value: Any) -> Any:
    """With Python's numbers and lists in place of numpy's."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else value


def expect(value: Any, kinds: type | tuple[type, ...], what: str, needed: str) -> Any:
    value = _plain(value)
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise UsageError(f"{what} must be {needed}, not {type(value).__name__}")
    return value


def check_callbacks(**callbacks: object) -> None:
    for name, value in callbacks.items():
        if value is not None and not callable(value):
            raise UsageError(f"{name} must be a function, not {type(value).__name__}")


def switch(value: object, flag: str) -> bool:
    return bool(expect(value, bool, flag, "True or False"))


def checked_location(location: object, what: str) -> str:
    path = os.fspath(location) if isinstance(location, os.PathLike) else location
    text = locations.normalize(expect(path, str, what, "a path or a URL"))
    if not text or "\0" in text:
        raise UsageError(f"{what} is empty or not a path")  # An unset shell variable must not mean ".".
    if locations.scheme_of(text) in ("s3", "gs") and {".", ".."}.intersection(text.split("/")):
        raise UsageError(
            f"{what} has . or .. as a folder's name, which storage services treat in different ways. "
            "Give the full path without it"
        )
    return text


def checked_output(location: object) -> str:
    output = checked_location(location, "OUTPUT")
    if output.rstrip("/").lower().endswith(".gguf"):
        raise UsageError(
            "streamconv does not write GGUF. Convert to a folder, and give that to llama.cpp's "
            "convert_hf_to_gguf.py, as docs/recipes.md shows"
        )
    return output


def _choice(*choices: str, also: Mapping[str, str] | None = None) -> OptionCheck:
    def check(value: object, flag: str) -> str:
        word = str(expect(value, str, flag, "a text")).strip().lower()
        word = (also or {}).get(word, word)
        if word not in choices:
            raise UsageError(f"{flag} is {value!r}; choose from {', '.join(choices)}")
        return word

    return check


def _settings(value: object, flag: str) -> dict[str, Any]:
    """Only the names are checked here. What a value may be depends on the family."""
    known, tidy = [*every_setting_name(), *OF_NO_FAMILY], dict[str, Any]()
    for typed, setting in expect(value, Mapping, flag, "a dict").items():
        key = expect(typed, str, "a setting's name", "a text").strip().lower()
        if key not in known:
            raise UsageError(unknown_setting(key, known))
        if tidy.setdefault(key, setting) is not setting:
            raise UsageError(f"{key} is given twice")
    return tidy


class Group(Enum):
    """The headings of --help."""

    USUAL = "options"
    SETTINGS = "the model's settings, where its files do not give them"
    OVERRIDES = "to overrule a check that has raised a false alarm"


class Flag(NamedTuple):
    group: Group
    help: str
    metavar: str | None  # None for a switch.
    check: OptionCheck


def _flag(group: Group, help: str, metavar: str | None = None, check: OptionCheck = switch) -> Any:
    """Declare an option, with the default that its kind has."""
    default = dict if check is _settings else bool if check is switch else lambda: None
    return field(default_factory=default, metadata={"flag": Flag(group, help, metavar, check)})


def _names(value: object, flag: str) -> list[str]:
    listed = value if isinstance(value, (list, tuple)) else [value]
    return [key.strip().lower() for text in listed for key in expect(text, str, flag, "a text").split(",")]


def _size(value: object, flag: str) -> int:
    return parse_size(expect(value, (int, str), flag, "a size"))


def _preset(value: object, flag: str) -> str:
    return preset_name(expect(value, str, flag, "a text"))


_DTYPE = _choice(*DTYPES, also={dtype.label: name for name, dtype in DTYPES.items() if dtype})
_LAYOUTS = ("interleaved", "half")


class ImportOptions(TypedDict, total=False):
    """Each is the command-line flag of the same name; `settings` is --set."""

    dtype: str | None
    base: Location | None
    text_only: bool
    max_memory: int | str | None
    config: Location | None
    preset: str | None
    settings: Mapping[str, Any] | None
    metadata: Location | None
    no_metadata: bool
    rope_layout: str | None
    no_weight_check: bool
    no_diff_check: bool
    ignore_key: str | Sequence[str] | None
    ignore_file: str | Sequence[str] | None
    allow_nonfinite: bool


class Options(ImportOptions, total=False):
    """Those of `to_easylm`, and the ones that only a Hugging Face folder has a use for."""

    tokenizer: Location | None
    chat_template: Location | None
    adapter: bool
    allow_small_tokenizer: bool


@dataclass(frozen=True)
class CheckedOptions:
    """`Options`, each in its one proper form."""

    tokenizer: str | None = _flag(
        Group.USUAL,
        "the tokenizer to include: a folder, a sentencepiece model or a tokenizer.json",
        "PATH",
        checked_location,
    )
    chat_template: str | None = _flag(
        Group.USUAL, "a Jinja chat template, or a JSON config that holds one", "FILE", checked_location
    )
    dtype: str | None = _flag(
        Group.USUAL, "the output's float type (default: keep, which loses nothing)", "|".join(DTYPES), _DTYPE
    )
    base: str | None = _flag(
        Group.USUAL,
        "the model that SOURCE was trained from. Its settings and tokenizer come along, and under a diff or "
        "an adapter its weights too",
        "MODEL",
        checked_location,
    )
    adapter: bool = _flag(Group.USUAL, "write a LoRA run as a PEFT adapter, without merging it")
    text_only: bool = _flag(Group.USUAL, "drop LWM's vision weights")
    max_memory: int | None = _flag(
        Group.USUAL,
        "the most memory to use, page cache included (default: up to one layer, if that much is free)",
        "SIZE",
        _size,
    )
    config: str | None = _flag(
        Group.SETTINGS, "a config.json, or its folder, in place of the base's", "PATH", checked_location
    )
    preset: str | None = _flag(
        Group.SETTINGS, "a known model, such as llama2_13b, llama3_8b or gemma_7b", "NAME", _preset
    )
    settings: Mapping[str, Any] = _flag(
        Group.SETTINGS,
        "one setting, such as rope_theta, vocab_size or temperature; may be repeated",
        "KEY=VALUE",
        _settings,
    )
    metadata: str | None = _flag(
        Group.SETTINGS, "the run's metadata.pkl, if it is not beside the checkpoint", "FILE", checked_location
    )
    no_metadata: bool = _flag(Group.SETTINGS, "ignore any metadata.pkl beside SOURCE or --base")
    rope_layout: str | None = _flag(
        Group.SETTINGS,
        "how a LLaMA checkpoint orders its rotary pairs (default: interleaved; Tulu can train half)",
        "|".join(_LAYOUTS),
        _choice(*_LAYOUTS),
    )
    no_weight_check: bool = _flag(
        Group.OVERRIDES, "go on although the weights contradict the head count, the layout or the tokenizer"
    )
    no_diff_check: bool = _flag(
        Group.OVERRIDES, "do not test whether SOURCE is a diff, or whether --base is its base"
    )
    ignore_key: Sequence[str] | None = _flag(
        Group.OVERRIDES,
        "treat this unknown key of a config as harmless, and leave it out; may be repeated",
        "KEY",
        _names,
    )
    ignore_file: Sequence[str] | None = _flag(
        Group.OVERRIDES,
        "go on without this file beside the weights; may be repeated, and may hold a *",
        "NAME",
        _names,
    )
    allow_small_tokenizer: bool = _flag(
        Group.OVERRIDES, "accept a tokenizer that leaves many of the embedding's rows unused"
    )
    allow_nonfinite: bool = _flag(Group.OVERRIDES, "convert weights that are NaN or infinite")

    @property
    def cast_to(self) -> DType | None:
        return DTYPES[self.dtype or "keep"]


FLAGS: dict[str, Flag] = {declared.name: declared.metadata["flag"] for declared in fields(CheckedOptions)}
IMPORT_FLAGS = [name for name in FLAGS if name in ImportOptions.__annotations__]


def flag_of(option: str) -> str:
    return "--set" if option == "settings" else f"--{option.replace('_', '-')}"


def check_options(given: Mapping[str, Any], allowed: Collection[str] = FLAGS) -> CheckedOptions:
    """Nearly every usage error is raised here, before any file is opened."""
    unknown = given.keys() - allowed
    if unknown:
        raise UsageError(f"unknown option {min(unknown)}; the options are {', '.join(allowed)}")
    options = CheckedOptions(
        **{
            name: FLAGS[name].check(value, flag_of(name))
            for name, value in given.items()
            if value is not None
        }
    )
    if options.metadata and options.no_metadata:
        raise UsageError("--metadata and --no-metadata exclude each other")
    if options.rope_layout and "rope_layout" in options.settings:
        raise UsageError("--rope-layout and --set rope_layout are the same option; give one of them")
    return options
