"""The rules in sentencepiece's precompiled character map.

    4 bytes: the trie's length    trie: a darts-clone double array    results: NUL-terminated UTF-8

An NFKC map has over 200,000 rules, but they share a few thousand nodes, and so does what we build.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

MAX_RULE_BYTES = 64  # NFKC's longest is 12.
MAX_RULES = 500_000
MAX_NODES = 100_000

_IS_VALUE = 1 << 31
_HAS_RESULT = 1 << 8
_BYTES = np.arange(1, 256)


@dataclass(frozen=True, eq=False)
class Node:
    result: str | None  # What the characters that lead here become, if they are a rule.
    children: dict[str, Node]
    rule_count: int

    def rules(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        for character, child in self.children.items():
            if child.result is not None:
                yield prefix + character, child.result
            if child.children:
                yield from child.rules(prefix + character)


def read_charsmap(charsmap: bytes) -> Node:
    """Raises ValueError if the map is damaged."""
    try:
        return _Reader(charsmap).node(0, 0)
    except IndexError:
        raise ValueError("its character map points outside itself") from None


class _Reader:
    def __init__(self, charsmap: bytes) -> None:
        length = int.from_bytes(charsmap[:4], "little")
        self._units = np.frombuffer(charsmap, "<u4", length // 4, 4)
        self._results = charsmap[4 + length :]
        self._nodes: dict[tuple[int, int], Node] = {}
        self._visits = 0

    def _base(self, position: int) -> int:
        unit = int(self._units[position])
        return position ^ ((unit >> 10) << ((unit & 0x200) >> 6))

    def _characters(self, base: int, started: bytes) -> Iterator[tuple[str, int]]:
        self._visits += 1
        if self._visits > MAX_NODES:
            raise ValueError(f"its character map is over the limit of {MAX_NODES:,} nodes")
        for byte in _BYTES[self._units[base ^ _BYTES] & (_IS_VALUE | 0xFF) == _BYTES].tolist():
            encoded = started + bytes([byte])
            if len(encoded) < 1 + (encoded[0] >= 0xC0) + (encoded[0] >= 0xE0) + (encoded[0] >= 0xF0):
                yield from self._characters(self._base(base ^ byte), encoded)
            else:
                yield encoded.decode(), base ^ byte

    def node(self, position: int, depth: int) -> Node:
        base, has_result = self._base(position), int(self._units[position]) & _HAS_RESULT
        if (base, has_result) not in self._nodes:
            if depth > MAX_RULE_BYTES:
                raise ValueError("its character map has a loop")
            result = None
            if has_result:
                start = int(self._units[base]) & ~_IS_VALUE
                result = self._results[start : self._results.index(0, start)].decode()
            children = {
                character: self.node(child, depth + len(character.encode()))
                for character, child in self._characters(base, b"")
            }
            count = (result is not None) + sum(child.rule_count for child in children.values())
            if count > MAX_RULES or not count:
                raise ValueError(f"its character map has a dead end or over {MAX_RULES:,} rules")
            self._nodes[base, has_result] = Node(result, children, count)
        return self._nodes[base, has_result]
