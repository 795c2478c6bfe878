"""A fact is one setting as one file or flag gives it, such as "rope_theta is 500000 in config.json".

Readers return facts, and decide.py chooses among them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from streamconv.families import Family, values
from streamconv.families.train_script import Values
from streamconv.families.values import Check

HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")
HEAD_COUNT = HEAD_KEYS[0]
DERIVED_HEAD_KEYS = HEAD_KEYS[1:]  # Users are asked only for the head count, and these follow from it.
BOS, EOS, PAD = TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
MODEL_TYPE, ARCHITECTURES, TIED = "model_type", "architectures", "tie_word_embeddings"
CONTEXT, WINDOW, LAYOUT = "max_position_embeddings", "sliding_window", "rope_layout"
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


class Rank(Enum):
    """What kind of word a fact is. decide.py puts these in order."""

    USER = auto()  # --set and --rope-layout.
    SHAPES = auto()  # What the stored tensors show.
    FOR_TRAINING = auto()  # What an imported model needs in order to be trained.
    TOKENIZER = auto()  # One that comes from elsewhere than SOURCE.
    RUN = auto()  # SOURCE's metadata.pkl, and what its trainer fixes.
    SOURCE = auto()  # Its config.json or params.json, or the JSON beside a checkpoint.
    OWN_TOKENIZER = auto()  # The one beside SOURCE's config.json.
    BASE = auto()  # --config, or else the files of --base.
    INHERITED = auto()  # What a run's metadata holds although its trainer did not need it, such as token ids.
    PRESET = auto()
    ASSUMED = auto()  # What a file suggests by saying nothing.
    DEFAULT = auto()


@dataclass(frozen=True)
class Doubt:
    """Stands in a fact for a value that nothing can vouch for. If that fact wins, the user is asked."""

    reason: str = ""
    # The values that it may be, each with when to choose it. Empty if it may be anything.
    candidates: tuple[tuple[Any, str], ...] = ()
    hint: str = ""
    is_dispute: bool = False  # Whether two files contradict each other.

    def allows(self, value: object) -> bool:
        return not self.candidates or any(value == candidate for candidate, _ in self.candidates)


class Fact(NamedTuple):
    key: str  # The name of a field of the family, or one of the constants above.
    value: Any  # It may be a Doubt.
    rank: Rank
    origin: str  # Where it stands, in words for people.
    option: str | None = None  # The option that brought it in, such as "base".

    @property
    def is_typed(self) -> bool:
        return self.rank is Rank.USER


Settings = dict[str, Fact]  # For each key, the fact that counts.
# What a key means depends on the family. So a reader is asked twice: with None, for the model_type that its
# files name, and once the family is known, for everything.
FactReader = Callable[[Family | None], list[Fact]]


def facts_of(stated: Values, rank: Rank, origin: str, option: str | None = None) -> list[Fact]:
    return [Fact(key, value, rank, origin, option) for key, value in stated.items()]


def family_named(model_type: str | None, rank: Rank, origin: str, option: str | None = None) -> list[Fact]:
    return [Fact(MODEL_TYPE, model_type, rank, origin, option)] if model_type else []


def as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def as_typed(value: object) -> str:
    """As it would follow `--set KEY=` in a shell."""
    text = f"{value:.10g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))
    return f"'{text}'" if isinstance(value, (Mapping, list)) else text.strip('"')
