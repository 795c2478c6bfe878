"""The options of the commands, declared once for the Python functions and for the command line."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NamedTuple, TypedDict, cast, get_type_hints

from streamconv.dtypes import DType
from streamconv.errors import UsageError
from streamconv.families.values import positive
from streamconv.memory import Budget
from streamconv.settings.claims import every_setting_name, unknown_setting
from streamconv.settings.presets import preset_name
from streamconv.sizes import parse_size
from streamconv.storage import locations
from streamconv.storage.locations import Location
from streamconv.weights.lora import ALPHA

DTYPES = {"keep": None, "bf16": DType.BF16, "fp16": DType.F16, "fp32": DType.F32}

Check = Callable[[Any, str], Any]  # Takes a value and its flag, and returns the value in its one proper form.


def expect(value: Any, kinds: type | tuple[type, ...], what: str, needed: str) -> Any:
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
    return text


def _choice(*choices: str, also: Mapping[str, str] | None = None) -> Check:
    def check(value: object, flag: str) -> str:
        word = str(expect(value, str, flag, "a text")).strip().lower()
        word = (also or {}).get(word, word)
        if word not in choices:
            raise UsageError(f"{flag} is {value!r}; choose from {', '.join(choices)}")
        return word

    return check


def _settings(value: object, flag: str) -> dict[str, Any]:
    """Only the names are checked here. What a value may be depends on the family."""
    known, tidy = [*every_setting_name(), ALPHA], dict[str, Any]()
    for typed, setting in expect(value, Mapping, flag, "a dict").items():
        key = expect(typed, str, "a setting's name", "a text").strip().lower()
        if key not in known:
            raise UsageError(unknown_setting(key, known))
        if tidy.setdefault(key, setting) is not setting:
            raise UsageError(f"{key} is given twice")
    try:
        return tidy | ({ALPHA: positive(tidy[ALPHA])} if ALPHA in tidy else {})
    except ValueError as rule:
        raise UsageError(f"{ALPHA} must be {rule}") from None


class Flag(NamedTuple):
    help: str
    metavar: str | None = None  # None for a switch.
    check: Check = switch


def _file(help: str, metavar: str) -> Flag:
    return Flag(help, metavar, checked_location)


_DTYPE_LABELS = {dtype.label: name for name, dtype in DTYPES.items() if dtype}


class ImportOptions(TypedDict, total=False):
    """Each is the command-line flag of the same name; `settings` is --set."""

    dtype: Annotated[
        str | None,
        Flag(
            "the output's float type (default: keep, which is lossless)",
            "|".join(DTYPES),
            _choice(*DTYPES, also=_DTYPE_LABELS),
        ),
    ]
    settings: Annotated[
        Mapping[str, Any] | None, Flag("a setting, as named in config.json", "KEY=VALUE", _settings)
    ]
    allow_nonfinite: Annotated[bool, Flag("convert weights that are NaN or infinite")]
    no_weight_check: Annotated[
        bool, Flag("go on although the weights contradict the head count or rotary layout")
    ]
    max_memory: Annotated[
        int | str | None,
        Flag(
            "the most memory to hold, page cache included (default: 256MiB, or less in a small container)",
            "SIZE",
            lambda value, flag: parse_size(expect(value, (int, str), flag, "a size")),
        ),
    ]


class Options(ImportOptions, total=False):
    """Each is the command-line flag of the same name; `settings` is --set."""

    preset: Annotated[
        str | None,
        Flag(
            "a known model, such as llama2_13b, llama3_8b or gemma_7b",
            "NAME",
            lambda value, flag: preset_name(expect(value, str, flag, "a text")),
        ),
    ]
    config: Annotated[Location | None, _file("the base model's config.json, or its folder", "PATH")]
    metadata: Annotated[
        Location | None, _file("the run's metadata.pkl, if it is not beside the checkpoint", "FILE")
    ]
    no_metadata: Annotated[bool, Flag("ignore the metadata.pkl beside the checkpoint")]
    rope_layout: Annotated[
        str | None,
        Flag(
            "a LLaMA checkpoint's rotary layout (default: interleaved)",
            "interleaved|half",
            _choice("interleaved", "half"),
        ),
    ]
    base: Annotated[
        Location | None,
        _file("the checkpoint or Hugging Face folder under a diff or a LoRA adapter", "MODEL"),
    ]
    no_diff_check: Annotated[bool, Flag("do not test whether SOURCE is a diff, or --base its base")]
    text_only: Annotated[bool, Flag("drop LWM's vision weights")]
    tokenizer: Annotated[
        Location | None, _file("a sentencepiece model, a tokenizer.json or a tokenizer folder", "PATH")
    ]
    chat_template: Annotated[
        Location | None, _file("a Jinja chat template, or a JSON config that holds one", "FILE")
    ]
    allow_small_tokenizer: Annotated[
        bool, Flag("accept a tokenizer that leaves many of the embedding's rows unused")
    ]


FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


def flag_of(option: str) -> str:
    return "--set" if option == "settings" else f"--{option.replace('_', '-')}"


class CheckedOptions:
    """Nearly every usage error is raised here, before any file is opened."""

    def __init__(self, options: Mapping[str, Any], allowed: Collection[str] = FLAGS) -> None:
        unknown = options.keys() - allowed
        if unknown:
            raise UsageError(f"unknown option {min(unknown)}; the options are {', '.join(allowed)}")
        self.given = cast(
            Options,
            {
                name: FLAGS[name].check(value, flag_of(name))
                for name, value in options.items()
                if value is not None
            },
        )
        self.dtype = DTYPES[self.given.get("dtype") or "keep"]
        self.settings = dict(self.given.get("settings") or {})
        self.max_memory = cast("int | None", self.given.get("max_memory"))
        if self.location("metadata") and self.is_set("no_metadata"):
            raise UsageError("--metadata and --no-metadata exclude each other")
        if self.location("chat_template") and not self.location("tokenizer"):
            raise UsageError("--chat-template needs --tokenizer, whose config holds the template")

    def is_set(self, option: str) -> bool:
        return bool(self.given.get(option))

    def location(self, option: str) -> str | None:
        return cast("str | None", self.given.get(option))

    def budget(self) -> Budget:
        return Budget(self.max_memory)
