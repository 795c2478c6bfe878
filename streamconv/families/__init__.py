"""The model families, one file each. docs/development.md shows how to add one."""

from __future__ import annotations

from streamconv.families.family import Model
from streamconv.families.gemma import Gemma, GemmaUnderLlamaNames
from streamconv.families.gptj import GptJ
from streamconv.families.llama import Llama
from streamconv.families.mistral import Mistral
from streamconv.families.olmo import Olmo

Family = type[Model]

# Where several fit a file and nothing says which it is, the first is taken.
FAMILIES: list[Family] = [Llama, Mistral, Gemma, GemmaUnderLlamaNames, Olmo, GptJ]


def families_of_type(model_type: str | None) -> list[Family]:
    """All of them if the type is not known."""
    return [family for family in FAMILIES if model_type in (None, family.model_type)]


def relative_of(family: Family, model_type: str | None) -> Family:
    """A file may describe a relative of the family, as a LLaMA trainer's metadata does for a Mistral."""
    return next((other for other in (family, *FAMILIES) if other.model_type == model_type), family)
