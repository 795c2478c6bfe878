"""The public names that need numpy. Users import them from the package itself."""

from streamconv.commands.convert import ConvertResult, convert
from streamconv.commands.inspect import Description, inspect
from streamconv.commands.options import ImportOptions, Options
from streamconv.commands.score import NextToken, ScoreResult, score
from streamconv.commands.steps import StepsResult
from streamconv.commands.to_easylm import ImportResult, to_easylm
from streamconv.commands.verify import VerifyResult, verify
from streamconv.families.family import Trainer
from streamconv.settings.claims import Setting
from streamconv.sources.runs import Checkpoint

__all__ = [
    "Checkpoint",
    "ConvertResult",
    "Description",
    "ImportOptions",
    "ImportResult",
    "NextToken",
    "Options",
    "ScoreResult",
    "Setting",
    "StepsResult",
    "Trainer",
    "VerifyResult",
    "convert",
    "inspect",
    "score",
    "to_easylm",
    "verify",
]
