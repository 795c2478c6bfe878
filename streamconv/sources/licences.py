"""A model's licence, notice and use policy. Llama's and Gemma's terms require them to go along."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from streamconv.basics.sizes import MIB
from streamconv.formats import hf_folder
from streamconv.sources.inputs import Inputs
from streamconv.storage import open_folder

_KINDS = ("licen[cs]e|copying", "notice", "use[-_ ]?policy|terms[-_ ]of[-_ ]use")
_DOCUMENT_ENDINGS = ("", ".md", ".txt", ".rst", ".html", ".pdf")
_ASKED_FOR_ON_THE_WEB = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
_MAX_BYTES = 4 * MIB


def _is_of_kind(name: str, kind: str) -> bool:
    """As MODEL_LICENSE.md and LICENSE.llama are licences, and license.py and licensed.txt are none."""
    stem, ending = os.path.splitext(name)
    is_document = (ending.lower() in _DOCUMENT_ENDINGS or stem.isupper()) and not name.startswith(".")
    return is_document and bool(re.search(rf"(?<![a-z])({kind})(?![a-z])", stem.lower()))


def licences_to_add(inputs: Inputs, present: Collection[str]) -> dict[str, bytes]:
    """Of each kind SOURCE's, or else the base's. A file of that name that is `present` in OUTPUT stays."""
    folders = [
        open_folder(model.given_folder)
        for model in (inputs.source, inputs.base)
        if model and model.given_folder
    ]
    listings = [(folder, hf_folder.file_names(folder, _ASKED_FOR_ON_THE_WEB)) for folder in folders]
    taken, found = {name.lower() for name in present}, {}
    for kind in _KINDS:
        for folder, names in listings:
            of_kind = [name for name in names if _is_of_kind(name, kind)]
            for name in of_kind:
                if name.lower() not in taken:
                    found[name] = folder.open(name).read_whole(_MAX_BYTES, "a licence")
            if of_kind:
                break
    return found
