"""The tensors in a file that torch.save wrote, without torch and without running its pickle.

zip, not compressed:  NAME/data.pkl    {name: _rebuild_tensor_v2(storage, offset, shape, strides, ...)}
                      NAME/data/KEY    the bytes of one storage
storage in the pickle: ("storage", its class, KEY, device, count of values)
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
from typing import Any

from streamconv.dtypes import DType
from streamconv.errors import InputError
from streamconv.formats.pickle_data import MAX_OPCODES, Call, read_pickle
from streamconv.formats.signatures import SIGNATURE_BYTES, bad_download
from streamconv.memory import Budget
from streamconv.sizes import MIB
from streamconv.storage import File
from streamconv.storage.reader import FileReader
from streamconv.views import Extent, StoredArray

MAX_INDEX_BYTES = 1 * MIB  # For the zip's directory, and for the pickle. A 65B model's are under 100 KB.

_FLOATS = {
    "torch.BFloat16Storage": DType.BF16,
    "torch.HalfStorage": DType.F16,
    "torch.FloatStorage": DType.F32,
    "torch.DoubleStorage": DType.F64,
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the lengths of the name and the extra field.
_ZIP_SIGNATURE = b"PK\x03\x04"


class _DirectoryReader(FileReader):
    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise ValueError(f"its directory is over the limit of {MAX_INDEX_BYTES // MIB} MiB")
        return super().read(size)


def read_torch_file(file: File, budget: Budget) -> dict[str, StoredArray]:
    head = file.read(0, SIGNATURE_BYTES)
    if not head.startswith(_ZIP_SIGNATURE):
        old = "not one of PyTorch's zip files. If PyTorch wrote it before 1.6, load it and save it again"
        raise InputError(f"{file.name} is {bad_download(head) or old}")
    try:
        return _Archive(file, budget).tensors()
    except (
        zipfile.BadZipFile,
        NotImplementedError,
        io.UnsupportedOperation,
        struct.error,
        ValueError,
    ) as error:
        raise InputError(
            f"{file.name} is cut short, damaged or not a PyTorch model: {str(error)[:300]}"
        ) from None


class _Archive:
    def __init__(self, file: File, budget: Budget) -> None:
        self._file, self._budget = file, budget
        with zipfile.ZipFile(_DirectoryReader(file)) as archive:
            self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def _extent(self, name: str) -> Extent:
        member = self._members.get(name)
        if member is None or member.compress_type != zipfile.ZIP_STORED or member.header_offset < 0:
            raise ValueError(f"its member {name[:80]} is missing or compressed")
        signature, *lengths = _LOCAL_HEADER.unpack(self._file.read(member.header_offset, _LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if signature != _ZIP_SIGNATURE or start + member.file_size > self._file.size:
            raise ValueError(f"its member {name[:80]} is not where the directory says")
        return Extent(start, member.file_size)

    def _content(self, name: str) -> bytes:
        offset, length = self._extent(name)
        if length > MAX_INDEX_BYTES:
            raise ValueError(f"its {name} is over the limit of {MAX_INDEX_BYTES // MIB} MiB")
        return self._file.read(offset, length)

    def tensors(self) -> dict[str, StoredArray]:
        if "byteorder" in self._members and self._content("byteorder") != b"little":
            raise ValueError("it is not little-endian")
        pickle = self._content("data.pkl")
        self._budget.require(100 * min(len(pickle), MAX_OPCODES), f"reading {self._file.name}")
        state = read_pickle(pickle)
        if not isinstance(state, dict):
            raise ValueError("it holds no dict of tensors")
        arrays = {}
        for name, value in state.items():
            try:
                arrays[name] = self._tensor(value)
            except (TypeError, AttributeError, LookupError):
                raise ValueError(f"{name[:200]} is not a plain tensor; it may be quantized") from None
        return arrays

    def _tensor(self, call: Any) -> StoredArray:
        if call.function == "torch._utils._rebuild_parameter":
            call = call.arguments[0]
        if not isinstance(call, Call) or call.function != "torch._utils._rebuild_tensor_v2":
            raise TypeError
        storage, first, shape, strides, *more = call.arguments
        kind, key = storage[1].dotted, storage[2]
        is_sound = isinstance(key, str) and len(shape) == len(strides) <= 8
        # A seventh argument holds flags, such as that the stored values are negated.
        if (
            not is_sound
            or any(more[2:])
            or not all(type(n) is int and n >= 0 for n in (first, *shape, *strides))
        ):
            raise TypeError
        if kind not in _FLOATS:
            return StoredArray(self._file, tuple(shape), kind[:80], ())
        orders = [order for order in (1, -1) if _is_row_major(shape[::order], strides[::order])]
        dtype, (offset, length) = _FLOATS[kind], self._extent(f"data/{key}")
        start, size = first * dtype.itemsize, math.prod(shape) * dtype.itemsize
        if not orders or start + size > length:
            raise ValueError("a tensor has gaps, or runs past its storage")
        return StoredArray(
            self._file, tuple(shape), dtype.label, (Extent(offset + start, size),), orders[0] < 0
        )


def _is_row_major(shape: list[int], strides: list[int]) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
