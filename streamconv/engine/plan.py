"""The plan fixes the place and the value of every output byte, in either direction. Making it does no I/O."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from streamconv.basics.dtypes import DType
from streamconv.basics.sizes import MIB
from streamconv.engine.growth import grown
from streamconv.engine.trained_rows import with_rows
from streamconv.families.family import Model
from streamconv.families.matching import EASYLM, HF, Naming, places
from streamconv.families.rules import VOCAB, Rule
from streamconv.formats import checkpoint_layout, hf_folder
from streamconv.formats.layout import Entry, Layout, Segment, lay_out
from streamconv.formats.safetensors_file import shard_layout
from streamconv.formats.views import View, Weight
from streamconv.storage import File
from streamconv.weights.lora import LowRank
from streamconv.weights.peft import PREFIX
from streamconv.weights.recipe import Recipe

# A checkpoint is written in parts of at least this, so that S3 can join them and a later attempt keep them.
LEAST_PART_BYTES = 256 * MIB


@dataclass(frozen=True)
class Tensor:
    """An output tensor: the sum of its terms and its product, in the entry's dtype."""

    entry: Entry
    terms: tuple[Weight, ...]  # One, or a diff and its base.
    product: LowRank | None = None
    # How it is to be stored, as in `Weight`.
    transposed: bool = False
    interleaved_head: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns as they are written."""
        rows, columns = (1, *self.entry.shape)[-2:]
        return rows, columns

    @property
    def is_sum(self) -> bool:
        return len(self.terms) > 1 or self.product is not None

    @property
    def value_dtype(self) -> DType:
        """What the sum is rounded to, before any cast: a diff's own dtype, and for a merge the output's."""
        return self.entry.dtype if self.product else self.terms[0].view.dtype

    @property
    def keeps_bits(self) -> bool:
        return not self.is_sum and self.value_dtype is self.entry.dtype

    @property
    def label(self) -> str:
        return f"{self.terms[0].name} ({self.entry.name})"

    @property
    def files(self) -> list[File]:
        factors = (self.product.up, self.product.down) if self.product else ()
        return [weight.view.file for weight in (*self.terms, *factors)]


@dataclass(frozen=True)
class Shard:
    """The unit of work and of resuming: a file of a folder, or a stretch of a checkpoint."""

    name: str
    layout: Layout
    tensors: tuple[Tensor, ...]
    start: int = 0  # Where it begins in its file.

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def data_size(self) -> int:
        return sum(tensor.entry.size for tensor in self.tensors)

    def stored(self, tensor: Tensor, file: File, start: int) -> Weight:
        """The tensor as it lies in a file that holds this shard from `start` on."""
        extents = tuple(
            extent._replace(offset=start + extent.offset) for extent in self.layout.slots[tensor.entry.name]
        )
        view = View(file, tensor.entry.dtype, extents, *tensor.shape, tensor.shape[1])
        return Weight(tensor.entry.name, view, tensor.transposed, tensor.interleaved_head)


@dataclass(frozen=True)
class Plan:
    shards: tuple[Shard, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.entry.shape) for tensor in self.tensors)

    @property
    def main_dtype(self) -> DType:
        return main_dtype(self.tensors)

    def index(self) -> dict[str, object]:
        places = {tensor.entry.name: shard.name for shard in self.shards for tensor in shard.tensors}
        total_size = sum(shard.data_size for shard in self.shards)
        return {
            "metadata": {"total_parameters": self.parameters, "total_size": total_size},
            "weight_map": dict(sorted(places.items())),
        }


def _tensors(
    recipe: Recipe, model: Model, naming: Naming, dtype: DType | None
) -> dict[tuple[Rule, int | None], Tensor]:
    """With no `dtype`, each tensor keeps its own."""
    sizes = replace(recipe.weights.sizes, vocab=model.vocab_size)
    terms = [weights.with_tied_weights() for weights in (recipe.weights, recipe.base) if weights]
    other_heads = set(model.heads().values()) - {model.head}
    tensors = {}
    for rule, layer in places(recipe.weights.family, sizes.layers):
        is_left_out = rule.role in other_heads or (rule.tied_to and model.tie_word_embeddings)
        if is_left_out or (rule.role, layer) not in terms[0].stored:
            continue
        weights = tuple(term.get(rule, layer, model) for term in terms)
        if (rule.role, layer) in recipe.replacements:
            weights = (recipe.replacements[rule.role, layer],)
        shape = tuple(map(sizes.length, naming.axes(rule)))
        tensor = Tensor(
            Entry(naming.name_of(rule, layer), dtype or weights[0].view.dtype, shape),
            weights,
            _product(recipe, rule, layer, model),
            naming.transposes(rule),
            naming.interleaved_head(rule, model),
        )
        tensor = _with_every_token(tensor, rule, sizes.vocab)
        if trained := recipe.trained_rows.get((rule.role, layer)):
            tensor = replace(tensor, terms=(with_rows(tensor.terms[0], trained),))
        tensors[rule, layer] = tensor
    return tensors


def _product(recipe: Recipe, rule: Rule, layer: int | None, model: Model) -> LowRank | None:
    if not recipe.adapter_naming or (rule.role, layer) not in recipe.pairs:
        return None
    up, down, divisor, alpha = recipe.pairs[rule.role, layer]
    up = replace(up, interleaved_head=recipe.adapter_naming.interleaved_head(rule, model))
    return LowRank(up, down, (alpha or recipe.alpha) / divisor)


def _with_every_token(tensor: Tensor, rule: Rule, vocab: int) -> Tensor:
    """A new token gets the mean of the others. The mean of a sum is the sum of its parts' means."""
    if VOCAB not in rule.axes:
        return tensor
    axis = HF.matrix_axes(rule).index(VOCAB)
    lead, *bases = tensor.terms
    # For the tokens that its base lacks, a diff holds whole values.
    terms = [lead, *(grown(base, axis, lead.shape[axis], with_zeros=True) for base in bases)]
    return replace(
        tensor,
        terms=tuple(grown(term, axis, vocab) for term in terms),
        product=tensor.product and replace(tensor.product, up=grown(tensor.product.up, axis, vocab)),
    )


def source_order(tensor: Tensor) -> tuple[str, int, int]:
    view = tensor.terms[0].view
    return view.file.name, view.extents[0].offset, view.first


def plan_folder(recipe: Recipe, model: Model, dtype: DType | None) -> Plan:
    """A shard for each layer and a last one for the rest."""
    layers = recipe.weights.sizes.layers
    groups: list[list[Tensor]] = [[] for _ in range(layers + 1)]
    for (_, layer), tensor in _tensors(recipe, model, HF, dtype).items():
        groups[layers if layer is None else layer].append(tensor)
    return Plan(
        tuple(
            _shard(
                hf_folder.shard_name(number, len(groups)),
                shard_layout([tensor.entry for tensor in group]),
                group,
            )
            for number, group in enumerate(groups, 1)
        )
    )


def plan_adapter(recipe: Recipe, model: Model, dtype: DType | None) -> Plan:
    """The LoRA factors alone, in the one file and under the names that PEFT loads."""
    weights, tensors = recipe.weights, []
    for rule, layer in places(weights.family, weights.sizes.layers):
        if product := _product(recipe, rule, layer, model):
            module = PREFIX + HF.name_of(rule, layer).removesuffix(".weight")
            for name, factor in (("lora_A", product.down), ("lora_B", product.up)):
                entry = Entry(f"{module}.{name}.weight", dtype or factor.view.dtype, factor.shape)
                tensors.append(Tensor(entry, (factor,)))
    layout = shard_layout([tensor.entry for tensor in tensors])
    return Plan((_shard(hf_folder.ADAPTER_WEIGHTS, layout, tensors),))


def plan_checkpoint(recipe: Recipe, model: Model, dtype: DType | None, streaming: bool = True) -> Plan:
    tensors = list(_tensors(recipe, model, EASYLM, dtype).values())
    entries = [tensor.entry for tensor in tensors]
    records = (checkpoint_layout.streaming_records if streaming else checkpoint_layout.nested_map)(entries)
    shards: list[Shard] = []
    group: list[Tensor] = []
    segments: list[Segment] = []
    start = size = 0
    for tensor, record in zip(tensors, records, strict=True):
        group.append(tensor)
        segments += record
        size += tensor.entry.size
        if size >= LEAST_PART_BYTES or tensor is tensors[-1]:
            shards.append(_shard(f"part-{len(shards) + 1:05}", lay_out(segments), group, start))
            group, segments, start, size = [], [], start + shards[-1].size, 0
    return Plan(tuple(shards))


def _shard(name: str, layout: Layout, tensors: Iterable[Tensor], start: int = 0) -> Shard:
    return Shard(name, layout, tuple(sorted(tensors, key=source_order)), start)


def files_of(tensors: Sequence[Tensor]) -> list[File]:
    return list({id(file): file for tensor in tensors for file in tensor.files}.values())


def main_dtype(tensors: Iterable[Tensor]) -> DType:
    """That of most bytes."""
    sizes: Counter[DType] = Counter()
    for tensor in tensors:
        sizes[tensor.entry.dtype] += tensor.entry.size
    return sizes.most_common(1)[0][0]
