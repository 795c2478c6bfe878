"""The first value that differs in a row whose checksums differ."""

from __future__ import annotations

from streamconv.basics.arrays import Array
from streamconv.basics.errors import MismatchError
from streamconv.engine.plan import Tensor
from streamconv.engine.reference import (
    decode,
    expected_bits,
    stored_rows,
    with_heads_along_rows,
    with_one_nan,
)
from streamconv.formats.views import Weight


def _row(weight: Weight, row: int) -> Array:
    stored, view = int(stored_rows(weight.shape[0], weight.interleaved_head)[row]), weight.view
    line = range(stored, stored + 1)
    return (view.part(range(view.rows), line) if weight.transposed else view.part(line)).read().reshape(-1)


def _is_as_in_transformers(weight: Weight) -> bool:
    return not weight.transposed and not weight.interleaved_head


def mismatch(tensor: Tensor, found: Weight, row: int) -> MismatchError:
    """`row` is numbered as in transformers, after `with_heads_along_rows`."""
    # The message uses the side that transformers can open. If neither is, it uses the one under test.
    found_is_easylm = tensor.transposed or not _is_as_in_transformers(found)
    names_source = found_is_easylm and _is_as_in_transformers(tensor.terms[0])
    tensor, found = with_heads_along_rows(tensor, found)
    product, dtype = None, tensor.entry.dtype
    if tensor.product:
        up, down = tensor.product.factors()
        product = up[stored_rows(len(up), tensor.product.up.interleaved_head)[row]] @ down
    sides = [expected_bits(tensor, [_row(term, row) for term in tensor.terms], product), _row(found, row)]
    if not tensor.keeps_bits:
        sides = [with_one_nan(bits, dtype) for bits in sides]
    column = int((sides[0] != sides[1]).argmax())
    wanted, got = (float(decode(bits, dtype)[column]) for bits in sides)
    named = tensor.terms[0] if names_source else found
    stored_row = int(stored_rows(named.shape[0], named.interleaved_head)[row])
    position: tuple[int, ...] = (column, stored_row) if named.transposed else (stored_row, column)
    if len(tensor.entry.shape) < 2:
        position = (stored_row + column,)  # One of the two is 0.
    in_source = tensor.terms[0]
    return MismatchError(
        f"{named.name} differs at {list(position)}: {found.name} in {found.view.file.name} holds {got!r}, "
        f"where {in_source.name} in {in_source.view.file.name} gives {wanted!r}",
        named.name,
        position,
    )
