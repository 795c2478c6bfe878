"""Reading chat templates, from a file of their own or from a tokenizer's config."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.formats.json_file import parse_object
from streamconv.storage import locations, open_file
from streamconv.tokenizer.folder import TEMPLATE, TokenizerFolder, read_files, without_mark

Templates = dict[str, str]  # By name. The usual one is "default".

_JSON_OBJECT = re.compile(r'\s*\{\s*"')  # Jinja opens with {{, {% or {#.


def templates_in(value: Any, name: str) -> Templates:
    """From the chat_template of a config, which is one text or a list of named ones."""
    with suppress(TypeError, KeyError):
        listed = value if isinstance(value, list) else [{"name": "default", "template": value}]
        found = value if isinstance(value, dict) else {item["name"]: item["template"] for item in listed}
        if found and all(isinstance(text, str) for pair in found.items() for text in pair):
            return dict(found)
    raise InputError(f"{name} has no chat_template that is a text or a list of named ones")


def stated_templates(found: TokenizerFolder, config: dict[str, Any]) -> Templates:
    """As in transformers, template files win over the config."""
    in_files = dict(found.named_templates)
    if TEMPLATE in found.contents:
        in_files = {"default": found.contents[TEMPLATE].decode(), **in_files}
    if in_files or not config.get("chat_template"):
        return in_files
    return templates_in(config["chat_template"], found.name)


def config_with_templates(config: dict[str, Any], templates: Templates) -> dict[str, Any]:
    """The config is the only place in which transformers 4.41 looks for them."""
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    stated = templates["default"] if list(templates) == ["default"] else listed
    return config | {"chat_template": stated} if templates else config


def read_templates(location: str, budget: Budget) -> Templates:
    """From a Jinja file, or from a JSON file that has a chat_template."""
    content = without_mark(read_files({TEMPLATE: open_file(location)}, budget)[TEMPLATE])
    if not content.strip():
        raise InputError(f"the chat template {location} is empty")
    text = content.decode().replace("\r\n", "\n")
    if locations.base_name(location).lower().endswith(".json") or _JSON_OBJECT.match(text):
        return templates_in(parse_object(content, location, budget).get("chat_template"), location)
    return {"default": text}
