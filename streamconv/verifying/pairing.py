"""Each tensor that a conversion would write, beside the stored one of the same name."""

from __future__ import annotations

from dataclasses import replace

from streamconv.basics.dtypes import BY_LABEL
from streamconv.basics.errors import MismatchError
from streamconv.conversion.laying_out import Conversion
from streamconv.engine.compare import Pair
from streamconv.families.matching import view_of
from streamconv.formats.views import Weight
from streamconv.verifying.stored_output import StoredOutput


def pair_tensors(conversion: Conversion, output: StoredOutput, dtype_is_known: bool) -> list[Pair]:
    """Unless the dtype is known, each tensor is compared as cast to the dtype in which it is stored."""
    arrays, name_of_output, pairs = dict(output.contents.arrays), output.contents.name, []
    for tensor in conversion.plan.tensors:
        entry = tensor.entry
        array = arrays.pop(entry.name, None)
        if array is None:
            raise MismatchError(f"{name_of_output} lacks {entry.name}", entry.name)
        dtype = entry.dtype if dtype_is_known else BY_LABEL.get(array.dtype, entry.dtype)
        if (array.dtype, array.shape) != (dtype.label, entry.shape):
            raise MismatchError(
                f"{entry.name} is {array.dtype[:80]} {list(array.shape)}, where {dtype.label} "
                f"{list(entry.shape)} is expected",
                entry.name,
            )
        view, is_flipped = view_of(array)
        found = Weight(entry.name, view, tensor.transposed != is_flipped, tensor.interleaved_head)
        pairs.append(Pair(replace(tensor, entry=replace(entry, dtype=dtype)), found))
    if output.model and output.model.tie_word_embeddings:
        # Reading the output has shown that a head which is stored as well equals the embedding.
        for rule in output.model.anatomy.rules:
            if rule.tied_to:
                arrays.pop(output.contents.naming.name_of(rule, None), None)
    if arrays:
        name = next(iter(arrays))
        raise MismatchError(f"{name_of_output} holds {name[:200]}, which SOURCE does not give", name)
    return pairs
