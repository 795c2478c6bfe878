"""A text that is longer than the model's context is scored window by window.

A window's first token is not scored, since nothing comes before it. So each window starts at the last token
of the one before. With a context of 4, the ten tokens `abcdefghij` give `abcd`, `defg` and `ghij`, and every
token after `a` is scored once. Where the text starts with BOS, that takes the first place in each window,
as a model that always saw BOS there does badly without it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Windows:
    ids: Sequence[int]
    context: int
    repeats_bos: bool

    @property
    def spans(self) -> list[range]:
        """The places of each window's tokens in the text. None is longer than the first."""
        starts = range(0, max(len(self.ids) - 1, 1), max(self.context - 1, 1))
        return [range(start, min(start + self.context, len(self.ids))) for start in starts]

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        """Where each window starts, and its ids."""
        for span in self.spans:
            first = self.ids[0 if self.repeats_bos else span.start]
            yield span.start, [first, *self.ids[span.start + 1 : span.stop]]
