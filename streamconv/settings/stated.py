"""Settings that are given by name: with --set, or in the record of an earlier conversion."""

from __future__ import annotations

from dataclasses import dataclass

from streamconv.basics.errors import InputError, UsageError
from streamconv.families import FAMILIES, Family
from streamconv.families.train_script import Values
from streamconv.settings.checks import check_settings, checks_of
from streamconv.settings.facts import FROM_ROPE_LAYOUT, FROM_SET, OF_NO_FAMILY, Claim, Origin

_TYPED = (FROM_SET, FROM_ROPE_LAYOUT)


@dataclass(frozen=True)
class StatedSettings:
    origin: Origin
    given: Values

    @property
    def model_type(self) -> str | None:
        if self.given.get("model_type") is None:
            return None
        name = str(self.given["model_type"]).strip().lower()
        known = list(dict.fromkeys(family.model_type for family in FAMILIES))
        if name not in known:
            raise self._error(f"model_type is {name[:80]!r}, but must be one of {', '.join(known)}")
        return name

    def claims(self, family: Family) -> list[Claim]:
        given = {key: value for key, value in self.given.items() if key not in (*OF_NO_FAMILY, "model_type")}
        if self.origin not in _TYPED:  # The record may be of a relative with more settings.
            given = {key: value for key, value in given.items() if key in checks_of(family)}
        try:
            checked = check_settings(family, given)
        except ValueError as error:
            raise self._error(str(error)) from None
        for key in self.given.keys() & OF_NO_FAMILY.keys():
            try:
                checked[key] = OF_NO_FAMILY[key](self.given[key])
            except ValueError as rule:
                raise self._error(f"{key} must be {rule}") from None
        return [Claim(self.origin, checked)]

    def _error(self, message: str) -> Exception:
        return UsageError(message) if self.origin in _TYPED else InputError(f"{self.origin.label}: {message}")
