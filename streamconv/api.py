"""The public names that need numpy. Users import them from the package itself."""

from streamconv.commands.convert import ConvertResult as ConvertResult
from streamconv.commands.convert import convert as convert
from streamconv.commands.inspect import inspect as inspect
from streamconv.commands.score import NextToken as NextToken
from streamconv.commands.score import ScoreResult as ScoreResult
from streamconv.commands.score import score as score
from streamconv.commands.steps import StepsResult as StepsResult
from streamconv.commands.to_easylm import ImportResult as ImportResult
from streamconv.commands.to_easylm import to_easylm as to_easylm
from streamconv.commands.verify import VerifyResult as VerifyResult
from streamconv.commands.verify import verify as verify
from streamconv.conversion.description import Description as Description
from streamconv.conversion.record import Setting as Setting
from streamconv.conversion.trainers import Trainer as Trainer
from streamconv.settings.options import ImportOptions as ImportOptions
from streamconv.settings.options import Options as Options
from streamconv.sources.runs import Checkpoint as Checkpoint
