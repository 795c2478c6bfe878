"""The reader of Meta's own layout, which Mistral's downloads also have.

    params.json            the settings
    consolidated.00.pth    one PyTorch file for each GPU that the model ran on, called a part here.
    consolidated.01.pth    Each holds a slice of every matrix, and the whole of every norm.

Mistral has one consolidated.safetensors in place of the parts. Every part holds every name, so only
the shapes show that one is missing, and only the norms that one belongs to another model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import BY_LABEL, to_float
from streamconv.basics.errors import InputError, some_of
from streamconv.basics.memory import Budget
from streamconv.families.matching import META
from streamconv.formats.assembled import AssembledFile
from streamconv.formats.hf_folder import file_names
from streamconv.formats.json_file import read_object
from streamconv.formats.small_reads import read_each
from streamconv.formats.tensor_file import read_tensors
from streamconv.formats.views import StoredArray, join
from streamconv.settings.meta_params import MetaParams
from streamconv.settings.options import CheckedOptions
from streamconv.sources.source import Arrays, Source
from streamconv.sources.twins import differ
from streamconv.storage import File, Folder, locations

PARAMS = "params.json"
SINGLE_FILE = "consolidated.safetensors"
MAX_PARTS = 16  # The 405B model has this many.

# The copies of a norm drift apart in training, by up to 0.01 in Llama 3 70B. Loaders take the first part's.
_MOST_DRIFT = 0.05
_PART = re.compile(r"consolidated\.\d\d\.pth")
_QUERY, _EMBEDDING = "layers.0.attention.wq.weight", "tok_embeddings.weight"
_CUT_BETWEEN_COLUMNS = (".wo.weight", ".w2.weight")
_ONE_MODEL = f"Put the consolidated files and the {PARAMS} of one model in a folder of their own"


def part_name(number: int) -> str:
    return f"consolidated.{number:02}.pth"


def holds_meta_model(names: Collection[str]) -> bool:
    return bool(_weight_files(names))


def read_meta_folder(
    folder: Folder, names: Collection[str], options: CheckedOptions, budget: Budget
) -> Source:
    found = MetaFolder(folder, budget)
    params = MetaParams(found.params_file.name, PARAMS, found.params)
    return Source(
        location=folder.location,
        name=folder.name,
        layout="meta",
        naming=META,
        arrays=found.arrays,
        files=tuple(found.files.values()),
        facts=params.facts,
        unread_keys=params.unread_keys,
        folder=folder,
        small_files=(found.params_file.location,),
    )


def _weight_files(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name == SINGLE_FILE or _PART.fullmatch(name))


class MetaFolder:
    def __init__(self, folder: Folder, budget: Budget) -> None:
        self.folder = folder
        self.names = file_names(self.folder, also=[PARAMS, *map(part_name, range(MAX_PARTS))])
        weight_files = self._choose_files()
        self.params_file = self.folder.open(PARAMS)
        document = read_object(self.params_file, budget)
        nested = document.get("model")
        self.params: dict[str, Any] = nested if isinstance(nested, dict) else document
        self.files: dict[str, File] = {name: self.folder.open(name) for name in weight_files}
        parts = {
            name: _without_buffers(read_tensors(file, name, budget)) for name, file in self.files.items()
        }
        self._refuse_other_tensors(parts)
        self._refuse_wrong_count(parts)
        self.arrays: Arrays = parts[weight_files[0]]
        if len(parts) > 1:
            self._refuse_other_norms(parts)
            self._refuse_copies(parts)
            self.arrays = self._joined(list(parts.values()))

    def _choose_files(self) -> list[str]:
        found = _weight_files(self.names)
        if PARAMS not in self.names:
            raise InputError(
                f"{self.folder.name} holds {found[0]} but no {PARAMS}, which states the model's settings. "
                "It comes with the weights; put it beside them"
            )
        if SINGLE_FILE in found and len(found) > 1:
            raise InputError(
                f"{self.folder.name} holds two sets of weights, {found[0]} and {SINGLE_FILE}, and nothing "
                "says which is meant. Move one of them out of the folder"
            )
        return found

    def _size(self, key: str) -> int:
        size = self.params.get(key)
        if type(size) is not int or size < 1:
            raise InputError(f"{self.params_file.name} must give {key} as a whole number above 0")
        return size

    def _refuse_other_tensors(self, parts: Mapping[str, Arrays]) -> None:
        for name in dict.fromkeys(name for arrays in parts.values() for name in arrays):
            kinds = {part: _kind(arrays.get(name)) for part, arrays in parts.items()}
            if odd := _odd_one(kinds):
                part, other = odd
                raise self._foreign(
                    part, other, f"its {name[:200]} is {kinds[part]}, and the other's is {kinds[other]}"
                )

    def _refuse_other_norms(self, parts: Mapping[str, Arrays]) -> None:
        for name, first in next(iter(parts.values())).items():
            if not (name.endswith("norm.weight") and first.is_vector):
                continue
            norms = read_each(_values, [arrays[name] for arrays in parts.values()], first.file)
            are_alike = [np.allclose(norm, norms[0], 0, _MOST_DRIFT, equal_nan=True) for norm in norms]
            if odd := _odd_one(dict(zip(parts, are_alike, strict=True))):
                raise self._foreign(*odd, f"its {name[:200]} has other values, where all parts should agree")

    def _foreign(self, part: str, other: str, difference: str) -> InputError:
        return InputError(
            f"{self.folder.name}: {part} does not belong to the same model as {other}: {difference}. "
            f"{_ONE_MODEL}"
        )

    def _refuse_wrong_count(self, parts: Mapping[str, Arrays]) -> None:
        """The share of the query matrix that one part holds tells how many parts there are."""
        first, arrays = next(iter(parts.items()))
        if _QUERY not in arrays or not arrays[_QUERY].is_matrix:
            raise InputError(
                f"{self.files[first].name} does not hold a LLaMA or Mistral model under Meta's names: "
                f"{_QUERY} is {_kind(arrays.get(_QUERY))}, where a matrix of floating-point values is needed"
            )
        rows, columns = arrays[_QUERY].shape
        dim = self._size("dim")
        all_rows = self._size("n_heads") * self._size("head_dim") if self.params.get("head_dim") else dim
        count = all_rows // rows
        if columns != dim or all_rows % rows or count > (1 if first == SINGLE_FILE else MAX_PARTS):
            raise InputError(
                f"{self.params_file.name} does not describe {first}: it calls for a {_QUERY} of shape "
                f"{[all_rows, dim]} in all, and that file holds {[rows, columns]}. {_ONE_MODEL}"
            )
        expected = [first] if first == SINGLE_FILE else [part_name(number) for number in range(count)]
        reason = f"The shapes in {first} and the sizes in {PARAMS} call for {count} file{'s' * (count > 1)}"
        if missing := [name for name in expected if name not in parts]:
            raise InputError(
                f"{self.folder.name} is missing {some_of(missing, MAX_PARTS)}. {reason}; add what is missing"
            )
        if surplus := [name for name in parts if name not in expected]:
            raise InputError(
                f"{self.folder.name} holds {some_of(surplus)}, for which the model has no place. "
                f"{reason}. {_ONE_MODEL}"
            )

    def _refuse_copies(self, parts: Mapping[str, Arrays]) -> None:
        """A part that was saved under a second name passes every other check."""
        starts = {part: _first_row(arrays[_QUERY]) for part, arrays in parts.items()}
        for one, other in combinations(parts, 2):
            is_suspect = starts[one] == starts[other] and any(starts[one])
            if is_suspect and not differ(parts[one][_QUERY], parts[other][_QUERY], in_full=True):
                raise InputError(
                    f"{self.folder.name}: {one} and {other} hold the same slice of {_QUERY}, so one is a "
                    "copy of the other under the wrong name. Replace it with the right file"
                )

    def _joined(self, parts: list[Arrays]) -> Arrays:
        files = list(self.files.values())
        whole = AssembledFile(locations.child(self.folder.name, "consolidated.NN.pth"), files)
        arrays = {}
        for name, array in parts[0].items():
            if not array.is_matrix:
                arrays[name] = array
                continue
            # LLaMA 1 and 2 cut the embedding between columns, and Llama 3 between rows.
            is_narrow_embedding = name == _EMBEDDING and array.shape[1] != self._size("dim")
            axis = int(is_narrow_embedding or name.endswith(_CUT_BETWEEN_COLUMNS))
            arrays[name] = join([part[name] for part in parts], axis, whole)
        return arrays


def _without_buffers(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.endswith("rope.freqs")}


def _first_row(array: StoredArray) -> bytes:
    return array.read_rows(range(1)).tobytes()


def _values(vector: StoredArray) -> Array:
    return to_float(vector.read_rows(range(1)), BY_LABEL[vector.dtype])


def _kind(array: StoredArray | None) -> str:
    return f"{array.dtype} of shape {list(array.shape)}" if array else "absent"


def _odd_one(facts: Mapping[str, Hashable]) -> tuple[str, str] | None:
    """A part whose fact differs from that of most parts, and one of those. None if all agree."""
    usual = Counter(facts.values()).most_common(1)[0][0]
    odd = [part for part, fact in facts.items() if fact != usual]
    return (odd[0], next(part for part in facts if part not in odd)) if odd else None
