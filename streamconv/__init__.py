"""Convert checkpoints between EasyLM and Hugging Face, in bounded memory."""

from __future__ import annotations

from importlib import import_module

from streamconv.basics.errors import (
    InputError,
    MismatchError,
    SourceChangedError,
    StorageError,
    StreamconvError,
    UsageError,
)
from streamconv.basics.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from streamconv.api import *  # noqa: F403

__all__ = [
    "Checkpoint",
    "ConvertResult",
    "Description",
    "ImportOptions",
    "ImportResult",
    "InputError",
    "MismatchError",
    "NextToken",
    "Options",
    "ScoreResult",
    "Setting",
    "SourceChangedError",
    "StepsResult",
    "StorageError",
    "StreamconvError",
    "Trainer",
    "UsageError",
    "VerifyResult",
    "__version__",
    "convert",
    "inspect",
    "score",
    "to_easylm",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The rest is imported on first use, so that a command can handle Ctrl-C while numpy loads."""
        if name not in __all__:
            raise AttributeError(f"module 'streamconv' has no attribute {name!r}")
        return getattr(import_module("streamconv.api"), name)

    def __dir__() -> list[str]:
        return __all__
