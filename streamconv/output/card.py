"""The README of a repository on the Hub. It states no licence, which is for the owner to choose.

A card follows from the record alone. So a README that equals the card of the record beside it is ours
and unedited, and may be rewritten. One in any other wording is left as it is.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from streamconv.basics.errors import safe_text
from streamconv.conversion.record import RECORD, Record
from streamconv.families import FAMILIES

README = "README.md"


def _code(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return "`" + safe_text(text).replace("`", "'").replace("|", "\\|") + "`"


def _described(file: Mapping[str, Any]) -> str:
    return _code(file.get("name")) + ("" if file.get("step") is None else f" at step {file['step']}")


def model_card(record: Record, is_adapter: bool = False) -> bytes:
    titles = {family.model_type: family.title for family in FAMILIES}
    title = titles.get(record.model_type, record.model_type)
    architectures = record.settings.get("architectures")
    is_reward_model = architectures is not None and "SequenceClassification" in str(architectures.value)
    on_base = f", on top of {_described(record.base)}," if record.base else ""
    lines = [
        "---",
        f"library_name: {'peft' if is_adapter else 'transformers'}",
        f"pipeline_tag: {'text-classification' if is_reward_model else 'text-generation'}",
        "tags:",
        f"- {record.model_type}",
        "- streamconv",
        "---",
        "",
        f"# A LoRA adapter for a {title} model" if is_adapter else f"# A {title} model",
        "",
        f"Converted from {_described(record.source)}{on_base} by streamconv {record.streamconv_version}. "
        f"`{RECORD}` has the full record.",
        "",
        "| Setting | Value |",
        "|---|---|",
        *(f"| {_code(key)} | {_code(setting.value)} |" for key, setting in record.settings.items()),
    ]
    return "\n".join([*lines, ""]).encode(errors="replace")
