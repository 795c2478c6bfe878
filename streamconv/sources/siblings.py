"""Whether --base is the sibling of the model that SOURCE names: SmolLM2-135M for SmolLM2-135M-Instruct.

The two have the same shapes and similar weights, so nothing else would show the mistake. Names differ
harmlessly in many other ways, as for a local folder or a 4-bit copy.
"""

from __future__ import annotations

import re

from streamconv.settings.questions import Question
from streamconv.storage import locations

_MARKS_OF_TUNING = ("instruct", "chat", "it")


def _parts_of_name(location: str) -> list[str]:
    on_hub = locations.hub_repository(location)
    if location.endswith((".model", ".json")):  # A tokenizer's file stands for its folder.
        location = locations.parent(location)
    return re.split(r"[-_. ]", locations.base_name(on_hub[0] if on_hub else location).lower())


def about_sibling(named: str | None, base: str | None, option: str, answer: str) -> tuple[Question, ...]:
    """`option` and `answer` are how the user says that --base is right all the same."""
    if not (named and base):
        return ()
    ours, theirs = _parts_of_name(named), _parts_of_name(locations.absolute(base))
    stems = [[part for part in parts if part not in _MARKS_OF_TUNING] for parts in (ours, theirs)]
    if ours == theirs or stems[0] != stems[1]:
        return ()
    worry = (
        f"SOURCE names {named}, and seems to have been trained from that and not from {{}}. Give that model "
        "with --base. To keep this base"
    )
    return (Question(f"its sibling {base}", worry, option, answer),)
