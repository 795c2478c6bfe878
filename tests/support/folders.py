"""Checks of what a folder's reader gives."""

import pytest

from streamconv import InputError
from streamconv.basics.dtypes import BY_LABEL
from streamconv.formats.hf_folder import file_names
from streamconv.formats.views import View
from streamconv.sources.meta_folder import MetaFolder
from streamconv.sources.model_folder import ModelFolder
from streamconv.storage import open_folder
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


def model_folder(location, budget):
    folder = open_folder(location)
    return ModelFolder(folder, file_names(folder), budget)


def meta_folder(location, budget):
    return MetaFolder(open_folder(location), budget)
