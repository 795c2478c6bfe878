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
