"""Checks of what a folder's reader gives."""

import pytest

from streamconv import InputError
from streamconv.basics.dtypes import BY_LABEL
from streamconv.formats.views import View
from tests.support.parsers import BUDGET


def view_of(array):
    rows, columns = (1, *array.shape)[-2:][:: -1 if array.column_major else 1]
    return View(array.file, BY_LABEL[array.dtype], array.extents, rows, columns, columns)


def assert_holds(arrays, tensors):
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        bits = view_of(array).read()
        assert (array.shape, array.dtype) == (tensors[name].shape, tensors[name].dtype.name)
        assert (bits.T if array.column_major else bits).tobytes() == tensors[name].tobytes(), name


def refusal(reader, folder):
    with pytest.raises(InputError) as caught:
        reader(str(folder), BUDGET)
    return str(caught.value)
