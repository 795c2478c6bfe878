"""Reading a matrix whose bytes lie in chunks, with gaps, or across files, through buffers of any size."""

import numpy as np
import pytest

from streamconv.basics.arrays import READ_MARGIN, allocate
from streamconv.basics.dtypes import DType
from streamconv.formats.assembled import AssembledFile, Piece, checked_files
from streamconv.formats.crc import CheckedFile
from streamconv.formats.views import Extent, StoredArray, View, Weight, join, locate
from tests.support.parsers import MemoryFile

VALUES = np.arange(12_000, dtype="<u2")
FILE = MemoryFile(VALUES.tobytes())


def view(rows, columns, step, first=0, extents=((0, 24_000),)):
    return View(FILE, DType.F16, tuple(Extent(*each) for each in extents), rows, columns, step, first)


@pytest.mark.parametrize(
    ("start", "length", "wanted"),
    [(0, 4, [(10, 4)]), (3, 2, [(13, 1), (20, 1)]), (4, 2, [(20, 2)]), (5, 6, [(21, 3), (30, 3)])],
)
def test_where_bytes_lie_in_chunks(start, length, wanted):
    assert list(locate([Extent(10, 4), Extent(20, 4), Extent(30, 4)], start, length)) == wanted


@pytest.mark.parametrize("spare", [0, 20, 50_000])
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (view(3, 2, 5, 1), [[1, 2], [6, 7], [11, 12]]),
        (view(3, 2, 4000, 1), [[1, 2], [4001, 4002], [8001, 8002]]),
        (view(3, 2, 2, extents=[(0, 6), (20, 6)]), [[0, 1], [2, 10], [11, 12]]),
        (view(3, 2, 2, extents=[(0, 4), (20, 8)]), [[0, 1], [10, 11], [12, 13]]),
        (view(9, 9, 10, 1).part(range(2, 4), range(3, 5)), [[24, 25], [34, 35]]),
    ],
)
def test_a_view_reads_the_same_through_any_buffer(stored, wanted, spare):
    out = np.zeros((stored.rows, stored.columns), "u2")
    stored.read_into(out, allocate(stored.least_buffer + spare))
    assert out.tolist() == wanted


def test_only_neighbours_within_a_row_are_joined():
    assert view(3, 2, 5, 1).joined(view(3, 3, 5, 3)) == view(3, 5, 5, 1)
    assert view(3, 2, 5, 1).joined(view(3, 4, 5, 3)) is None
    assert view(3, 2, 5, 1).joined(view(3, 2, 5, 4)) is None


def test_a_weight_that_is_stored_the_other_way_round():
    weight = Weight("name", view(2, 3, 3), transposed=True)
    assert weight.corner(2, 9).tolist() == [[0, 3], [1, 4]]
    assert (weight.shape, weight.first_rows(1).shape, weight.first_rows(9).shape) == ((3, 2), (1, 2), (3, 2))


def test_the_arrays_that_can_be_weights():
    kinds = [((1,), "float16", 2), ((1, 1), "float16", 2), ((0,), "float16", 0), ((0, 1), "float16", 0)]
    kinds += [((1,), "int8", 1), ((1, 1), "int8", 1), ((1, 1, 1), "float16", 2)]
    arrays = [StoredArray(FILE, shape, dtype, (Extent(0, size),)) for shape, dtype, size in kinds]
    assert [(each.is_vector, each.is_matrix) for each in arrays] == [(1, 0), (0, 1), *[(0, 0)] * 5]


@pytest.mark.parametrize("room", [2, 6, 14, 1000])
def test_a_piece_with_gaps_reads_the_same_through_any_buffer(room):
    piece = Piece(FILE, 2, 2, 3, 2, 10, 4)
    assert (piece.span, piece.is_row_major, piece.lies_by_columns) == (26, False, False)
    for each, wanted in [(piece, [[1, 3], [6, 8], [11, 13]]), (piece.transposed(), [[1, 6, 11], [3, 8, 13]])]:
        out = np.zeros((each.rows, each.columns), "u2")
        each.read_into(out, allocate(READ_MARGIN + room))
        assert out.tolist() == wanted


def test_how_a_piece_lies():
    shapes = [(2, 2, 4, 2), (1, 2, 0, 2), (2, 1, 2, 8), (1, 2, 2, 4), (2, 2, 2, 4), (2, 2, 2, 2)]
    pieces = [Piece(FILE, 0, 2, *shape) for shape in shapes]
    assert [each.is_row_major for each in pieces] == [True, True, True, False, False, False]
    assert [each.lies_by_columns for each in pieces] == [False, False, False, False, True, False]


@pytest.mark.parametrize(
    ("axis", "by_columns", "shape", "wanted"),
    [
        (0, False, (4, 2), [0, 1, 2, 3, 10, 11, 12, 13]),
        (1, False, (2, 4), [0, 1, 10, 11, 2, 3, 12, 13]),
        (0, True, (4, 2), [0, 1, 10, 11, 2, 3, 12, 13]),
    ],
)
def test_slices_are_read_as_one_matrix_from_any_offset(axis, by_columns, shape, wanted):
    file = AssembledFile("whole", [FILE])
    slices = [StoredArray(FILE, (2, 2), "float16", (Extent(offset, 8),), by_columns) for offset in (0, 20)]
    whole = join(slices, axis, file)
    assert (whole.shape, whole.column_major, file.size) == (shape, by_columns, 16)
    for start, end in [(0, 8), (1, 3), (3, 7), (4, 8), (1, 5)]:
        assert np.frombuffer(file.read(2 * start, 2 * (end - start)), "<u2").tolist() == wanted[start:end]


def test_the_checksums_that_a_read_depends_on():
    first, second = parts = [CheckedFile(FILE, start, start + 4, 1) for start in (0, 4)]
    file = AssembledFile("whole", parts)
    for part in parts:
        file.append([Piece(part, 0, 2, 1, 2, 4, 2)])
    found = [list(checked_files(file, *span)) for span in [(0, 4), (3, 2), (4, 4)]]
    assert found == [[first], [first, second], [second]]
    assert file.version is None
