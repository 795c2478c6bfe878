"""What the files of the model given with --base say, as the base's word and not the source's."""

from __future__ import annotations

from dataclasses import dataclass

from streamconv.families import Family
from streamconv.settings.facts import LAYOUT, LAYOUT_OF_BASE, Claim, Claimant, Origin, Party


@dataclass(frozen=True)
class OfBase:
    file: Claimant
    describes: bool  # False if --config takes its place. It then only says how the base itself is stored.

    @property
    def origin(self) -> Origin:
        return attributed_to_base(self.file.origin)

    @property
    def model_type(self) -> str | None:
        return self.file.model_type if self.describes else None

    def claims(self, family: Family) -> list[Claim]:
        claims = []
        for claim in self.file.claims(family):
            values = dict(claim.without([LAYOUT]).values) if self.describes else {}
            if isinstance(claim.values.get(LAYOUT), str):
                values[LAYOUT_OF_BASE] = claim.values[LAYOUT]
            claims.append(Claim(attributed_to_base(claim.origin), values))
        return claims


def attributed_to_base(origin: Origin) -> Origin:
    return Origin(Party.BASE if origin.party is Party.SOURCE else origin.party, f"--base: {origin.label}")
