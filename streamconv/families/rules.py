"""How a family names and shapes its weights."""

from __future__ import annotations

from dataclasses import dataclass

LAYER = "{layer}"  # In a weight's name, where the layer's number goes.

# What a weight does in the forward pass. The role of a bias is that of its weight, with BIAS added.
Role = str
EMBEDDING, FINAL_NORM, LM_HEAD, SCORE_HEAD = "embedding", "final norm", "language head", "score head"
ATTENTION_NORM, QUERY, KEY, VALUE, ATTENTION_OUT = "attention norm", "query", "key", "value", "attention out"
FFN_NORM, GATE, UP, DOWN = "feed-forward norm", "gate", "up", "down"
BIAS = " bias"

Axis = str | int  # The name of a size that several weights share, or a fixed length.
VOCAB = "vocab"  # The axis that has a place for each token.


@dataclass(frozen=True)
class Rule:
    """One weight: its role, its name in each format, and its shape."""

    role: Role
    easylm: str
    hf: str
    axes: tuple[Axis, ...]  # Its shape in EasyLM.
    transposed: bool = False  # Flax keeps a linear layer's matrix as [in, out], and torch as [out, in].
    optional: bool = False
    tied_to: Role | None = None  # The weight that stands in for it when the embeddings are tied.
    meta: str = ""  # Its name in Meta's own files, if the family comes in those.

    @property
    def in_layers(self) -> bool:
        return LAYER in self.easylm

    @property
    def rotary(self) -> bool:
        """Whether the order of its outputs depends on the rotary layout."""
        return self.role.removesuffix(BIAS) in (QUERY, KEY)

    def bias(self) -> Rule:
        """The rule for this weight's bias, which both formats keep beside the weight."""
        easylm, hf = self.easylm.rpartition("/")[0], self.hf.rpartition(".")[0]
        return Rule(self.role + BIAS, f"{easylm}/bias", f"{hf}.bias", self.axes[-1:])


@dataclass(frozen=True)
class Sizes:
    """The length of each named axis."""

    vocab: int
    hidden: int
    ffn: int
    layers: int
    query_width: int  # The number of heads times the head size.
    kv_width: int

    def length(self, axis: Axis) -> int:
        return axis if isinstance(axis, int) else getattr(self, axis)

    def shape(self, rule: Rule) -> tuple[int, ...]:
        """In EasyLM."""
        return tuple(map(self.length, rule.axes))
