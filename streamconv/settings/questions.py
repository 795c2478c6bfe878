"""What came in and was not used, such as an unknown key or a second file of weights.

A conversion stops at each until the user has answered it with a flag. `verify` only lists them.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from streamconv.basics.errors import InputError
from streamconv.settings.options import CheckedOptions, flag_of


class Question(NamedTuple):
    subject: str  # What was found, such as "use_alibi = True (metadata.pkl)".
    worry: str  # A text with {} for the subject. It ends with the case in which the flag is the answer.
    option: str  # The option that answers it,
    answer: str  # and the value to give.
    found: object = None  # A key with its value, or a file's location, if another input may account for it.

    @property
    def flag(self) -> str:
        return f"{flag_of(self.option)} {shlex.quote(self.answer)}"

    def is_answered(self, options: CheckedOptions) -> bool:
        given = getattr(options, self.option)
        if self.option == "settings":
            return self.answer.partition("=")[0] in given
        return is_among(self.answer, given) if isinstance(given, list) else bool(given)


def is_among(name: str, patterns: Sequence[str] | None) -> bool:
    """Whether the values of --ignore-key or --ignore-file, which are in lower case, cover this name."""
    return any(name.lower() == pattern or fnmatchcase(name.lower(), pattern) for pattern in patterns or ())


def refuse_unanswered(questions: Sequence[Question], options: CheckedOptions) -> None:
    if unanswered := [question for question in questions if not question.is_answered(options)]:
        alike = [question for question in unanswered if question.worry == unanswered[0].worry]
        subjects = ", ".join(dict.fromkeys(question.subject for question in alike))
        flags = " ".join(dict.fromkeys(question.flag for question in alike))
        raise InputError(f"{alike[0].worry.replace('{}', subjects)}, pass {flags}")
