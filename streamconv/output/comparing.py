"""Which of the shards that were written earlier are right.

A shard is right if it is proven (see proof.py), or if its every byte is what the source now gives. A few
values of each matrix are looked at first. They can show that a shard is wrong, never that it is right, and
they spare us reading the whole of another model that has the same shapes.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress, progress_counter
from streamconv.engine.compare import Pair, differences
from streamconv.engine.reference import expected_bits, with_one_nan
from streamconv.output.destination import Found
from streamconv.storage import File

_SAMPLED_VALUES = 8  # Where a matrix is stored transposed, each costs a stored row.


def right_shards(
    shards: Sequence[Found],
    budget: Budget,
    on_progress: OnProgress | None,
    *,
    trusts_proof: bool,
    all_or_none: bool = False,
) -> dict[str, File]:
    """The file of each, by its name. With `all_or_none`, the first wrong shard ends the comparison."""
    right: dict[str, File] = {}
    pairs, shard_of = list[Pair](), dict[str, str]()
    for found in shards:
        shard = found.shard
        if not (found.is_proven and trusts_proof):
            own = [Pair(tensor, shard.stored(tensor, found.file, found.start)) for tensor in shard.tensors]
            if not _has_right_header(found) or any(map(_sample_differs, own)):
                if all_or_none:
                    return {}
                continue
            pairs += own
            shard_of |= {tensor.entry.name: shard.name for tensor in shard.tensors}
        right[shard.name] = found.file
    if not pairs:
        return right
    advance = progress_counter(on_progress, sum(pair.tensor.entry.size for pair in pairs))
    with closing(differences(pairs, budget, advance)) as found_differences:
        for difference in found_differences:
            if all_or_none:
                return {}
            right.pop(shard_of[difference.pair.tensor.entry.name], None)
    return right


def _has_right_header(found: Found) -> bool:
    """Whether all the bytes around the tensors' data are right."""
    literals = found.shard.layout.literals
    return all(found.file.read(found.start + offset, len(data)) == data for offset, data in literals)


def _sample_differs(pair: Pair) -> bool:
    """The sample is the start of a matrix's first row, which is the first in every rotary layout."""
    tensor, found = pair
    if len(tensor.entry.shape) < 2:
        return False
    product, dtype = None, tensor.entry.dtype
    if tensor.product:
        up, down = tensor.product.factors()
        product = up[:1] @ down[:, :_SAMPLED_VALUES]
    *terms, stored = (weight.corner(1, _SAMPLED_VALUES) for weight in (*tensor.terms, found))
    expected = expected_bits(tensor, terms, product)
    return not np.array_equal(with_one_nan(expected, dtype), with_one_nan(stored, dtype))
