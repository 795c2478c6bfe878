"""A claim is what one party, such as the user or a run's metadata, says about a model's settings.

A `Claimant`, say the file given with --config, makes the `Claim` that rope_theta is 500000. precedence.py
ranks that against the other claims. The winner is the `Decision`, with --config as its `Origin`, and results
show it as a `Setting`.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol

from streamconv.basics.errors import Remedy
from streamconv.families import Family, values
from streamconv.families.train_script import Values
from streamconv.families.values import Check

HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")
DERIVED_HEAD_KEYS = HEAD_KEYS[1:]  # Users are asked only for the head count, and these follow from it.
BOS, EOS, PAD = TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
ARCHITECTURES, TIED = "architectures", "tie_word_embeddings"
LAYOUT, LAYOUT_OF_BASE = "rope_layout", "the base's rope_layout"
CONTEXT, WINDOW = "max_position_embeddings", "sliding_window"
ALPHA, VOCAB_SIZE = "lora_alpha", "vocab_size"
# The keys of a generation config that --set takes. With null, one is removed.
SAMPLING: dict[str, Check] = {
    "do_sample": values.flag,
    **dict.fromkeys(("temperature", "repetition_penalty"), values.positive),
    **dict.fromkeys(("top_p", "min_p", "typical_p"), values.share),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size"), partial(values.count, least=0)),
    **dict.fromkeys(("num_beams", "max_length", "max_new_tokens"), values.count),
}
OF_NO_FAMILY = {ALPHA: values.positive} | {key: values.optional(check) for key, check in SAMPLING.items()}


class Party(Enum):
    """Who can have a say. precedence.py ranks them."""

    SHAPES = auto()
    USER = auto()  # --set and --rope-layout.
    TOKENIZER = auto()
    SOURCE = auto()  # Its metadata.pkl, config.json or params.json, or the JSON beside a checkpoint.
    BASE = auto()  # --config, or the config of --base.
    # The token ids in a run's metadata. They are seldom those that its tokenizer used, and name only one EOS.
    RUN_IDS = auto()
    PRESET = auto()
    DEFAULT = auto()


class Origin(NamedTuple):
    party: Party
    label: str  # For people. If it names a flag, the value came from that option.

    @property
    def is_metadata(self) -> bool:
        """Whether --no-metadata would remove it."""
        return self.party is Party.SOURCE and not self.label.endswith(".json")


FROM_SHAPES = Origin(Party.SHAPES, "tensor shapes")
FROM_SET, FROM_ROPE_LAYOUT = Origin(Party.USER, "--set"), Origin(Party.USER, "--rope-layout")


class Decision(NamedTuple):
    """A value and who gave it. Until they are ranked, a setting may have several."""

    value: Any
    origin: Origin


@dataclass(frozen=True)
class Setting:
    """A decision as results and records show it."""

    value: Any
    origin: str


@dataclass(frozen=True)
class Doubt:
    """Stands in a claim for a value that its party cannot vouch for. If it wins, the user is asked."""

    reason: str
    # The values that it may be, each with when to choose it. Empty if it may be anything.
    candidates: tuple[tuple[Any, str], ...] = ()
    hint: str = ""

    def allows(self, value: object) -> bool:
        return not self.candidates or any(value == candidate for candidate, _ in self.candidates)

    def remedies(self, name: str) -> list[Remedy]:
        return [Remedy({name: as_typed(value)}, when) for value, when in self.candidates]


@dataclass(frozen=True)
class Claim:
    origin: Origin
    values: Values

    def without(self, keys: Collection[str]) -> Claim:
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def only(self, keys: Collection[str]) -> Claim:
        return self.without(self.values.keys() - set(keys))


class Claimant(Protocol):
    """A file or a flag that describes a model. What it means depends on the family, which it may name."""

    @property
    def origin(self) -> Origin: ...

    @property
    def model_type(self) -> str | None: ...

    def claims(self, family: Family) -> list[Claim]: ...


def as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def as_typed(value: object) -> str:
    """As it would follow `--set KEY=` in a shell."""
    text = f"{value:.10g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))
    return f"'{text}'" if isinstance(value, (Mapping, list)) else text.strip('"')
