"""The options that `convert`, `inspect` and `verify` share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

from streamconv.errors import UsageError
from streamconv.formats.dtypes import DType
from streamconv.llama.presets import preset_name
from streamconv.llama.settings import check_settings
from streamconv.memory import parse_budget
from streamconv.storage import locations
from streamconv.storage.locations import Location

DTYPES = {"keep": None, "bf16": DType.BF16, "fp16": DType.F16, "fp32": DType.F32}
ROPE_LAYOUTS = ("interleaved", "half")


class Options(TypedDict, total=False):
    """Each is the command-line flag of the same name; `settings` is --set."""

    dtype: str | None
    preset: str | None
    config: Location | None
    settings: Mapping[str, Any] | None
    rope_layout: str | None
    metadata: Location | None
    no_metadata: bool
    base: Location | None
    no_diff_check: bool
    tokenizer: Location | None
    chat_template: Location | None
    allow_nonfinite: bool
    max_memory: int | str | None


def checked_user_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return check_settings(settings or {})
    except ValueError as error:
        raise UsageError(str(error)) from None


def checked_location(location: Location, what: str) -> str:
    text = locations.normalize(location)
    if not text or "\0" in text:
        raise UsageError(f"{what} is empty or not a path")  # An unset shell variable must not mean ".".
    return text


class CheckedOptions:
    """Every usage error is raised here, before any file is opened."""

    def __init__(self, options: Options) -> None:
        unknown = options.keys() - Options.__annotations__.keys()
        if unknown:
            raise UsageError(
                f"unknown option {min(unknown)}; the options are {', '.join(Options.__annotations__)}"
            )

        def location(given: Location | None, flag: str) -> str | None:
            return None if given is None else checked_location(given, flag)

        dtype = (options.get("dtype") or "keep").lower()
        spellings = DTYPES | {known.label: known for known in DTYPES.values() if known}
        if dtype not in spellings:
            raise UsageError(f"--dtype is {dtype!r}; choose from {', '.join(DTYPES)}")
        self.dtype = spellings[dtype]
        self.dtype_given = options.get("dtype") is not None
        preset, layout = options.get("preset"), options.get("rope_layout")
        self.preset = None if preset is None else preset_name(preset)
        self.rope_layout = None if layout is None else layout.lower()
        if self.rope_layout not in (None, *ROPE_LAYOUTS):
            raise UsageError(f"--rope-layout is {layout!r}; choose from {', '.join(ROPE_LAYOUTS)}")
        self.settings = checked_user_settings(options.get("settings"))
        self.config = location(options.get("config"), "--config")
        self.metadata = location(options.get("metadata"), "--metadata")
        self.base = location(options.get("base"), "--base")
        self.tokenizer = location(options.get("tokenizer"), "--tokenizer")
        self.chat_template = location(options.get("chat_template"), "--chat-template")
        self.max_memory = parse_budget(options.get("max_memory"))
        self.no_metadata = options.get("no_metadata", False)
        self.no_diff_check = options.get("no_diff_check", False)
        self.allow_nonfinite = options.get("allow_nonfinite", False)
        if self.metadata and self.no_metadata:
            raise UsageError("--metadata and --no-metadata exclude each other")
        if self.chat_template and not self.tokenizer:
            raise UsageError("--chat-template needs --tokenizer, whose config holds the template")
