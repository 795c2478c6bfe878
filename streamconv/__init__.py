"""Convert EasyLM LLaMA checkpoints to Hugging Face safetensors folders, in bounded memory."""

from streamconv.commands.convert import ConvertResult, convert
from streamconv.commands.inspect import Description, inspect
from streamconv.commands.options import Options
from streamconv.commands.score import NextToken, ScoreResult, score
from streamconv.commands.verify import VerifyResult, verify
from streamconv.errors import (
    InputError,
    MismatchError,
    SourceChangedError,
    StorageError,
    StreamconvError,
    UsageError,
)
from streamconv.llama.resolve import Setting
from streamconv.version import __version__

__all__ = [
    "ConvertResult",
    "Description",
    "InputError",
    "MismatchError",
    "NextToken",
    "Options",
    "ScoreResult",
    "Setting",
    "SourceChangedError",
    "StorageError",
    "StreamconvError",
    "UsageError",
    "VerifyResult",
    "__version__",
    "convert",
    "inspect",
    "score",
    "verify",
]
