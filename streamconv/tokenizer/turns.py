"""Finding the token with which a chat template ends the model's turn, so that generation stops there.

Rendering a template would need Jinja. But nearly all templates end a turn with EOS or with one of a few
well-known tokens, so we look for those in the template's text. For any other the user is asked.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

# The end tokens of each well-known chat format.
_FORMATS = (
    ("<|eot_id|>", "<|eom_id|>"),  # Llama 3. The second ends a call of a tool.
    ("<|eot|>",),  # Llama 4
    ("<|im_end|>",),  # ChatML
    ("<end_of_turn>",),  # Gemma 1 to 3
    ("<turn|>",),  # Gemma 4
    ("<|end|>",),  # Phi, StarChat
    ("<|return|>", "<|call|>"),  # gpt-oss
    ("<|end_of_turn|>",),  # OpenChat
    ("<|END_OF_TURN_TOKEN|>",),  # Command R
    ("<end_of_utterance>",),  # Idefics
    ("<\uff5cend\u2581of\u2581sentence\uff5c>",),  # DeepSeek
)
END_TOKENS = tuple(token for tokens in _FORMATS for token in tokens)

_LOOP_START = re.compile(r"\{%[-+]?\s*for\s")
_EOS_VARIABLE = re.compile(r"\beos_token\b")
# A variable such as sep_token, or a token that is put together, as in '<|' + role + '|>'.
_INDIRECT_TOKEN = re.compile(r"""\b(?!bos_|eos_)\w+_token\b|<\|?(['"]|\{\{)""")


def find_turn_ends(
    template: str, special: Mapping[str, int], eos: int | None, listed_ends: Collection[int]
) -> list[int]:
    """Empty if we cannot tell. `listed_ends` are ids at which the tokenizer's own model stops."""
    template = _without_comments(template)
    by_format = [
        [special[text] for text in texts if text in special and text in template] for texts in _FORMATS
    ]
    found = [ids for ids in by_format if ids]
    if found:
        # With the tokens of two formats, one may end only a part of a turn, as <|end|> does in gpt-oss.
        return found[0] if len(found) == 1 else []

    # An EOS outside the loop over the messages ends the whole conversation, and not each turn.
    loop = _inside_loops(template)
    written = [id for text, id in special.items() if (id == eos or id in listed_ends) and text in loop]
    if eos is not None and _EOS_VARIABLE.search(loop):
        written.append(eos)
    return written


def may_write_any(template: str, tokens: Collection[str]) -> bool:
    template = _without_comments(template)
    return any(text in template for text in tokens) or bool(_INDIRECT_TOKEN.search(template))


def _without_comments(template: str) -> str:
    before, *from_each_comment = template.split("{#")
    return before + "".join(text.partition("#}")[2] for text in from_each_comment)


def _inside_loops(template: str) -> str:
    """From the start of the first loop to the end of the last."""
    start = _LOOP_START.search(template)
    return template[start.end() :].rpartition("endfor")[0] if start else ""
