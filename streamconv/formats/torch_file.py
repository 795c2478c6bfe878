"""The tensors in a file that torch.save wrote, without torch and without running its pickle.

zip, not compressed:  NAME/data.pkl    {name: _rebuild_tensor_v2(storage, offset, shape, strides, ...)}
                      NAME/data/KEY    the bytes of one storage
storage in the pickle: ("storage", its class, KEY, device, count of values)

A tensor is any strided view of a storage. One with gaps is read through an `AssembledFile`.
The zip's directory has a CRC-32 of each member, or 0 if the writer turned those off.
"""

from __future__ import annotations

import io
import struct
import zipfile
from typing import Any, NamedTuple

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import MIB
from streamconv.formats.assembled import AssembledFile, Piece
from streamconv.formats.crc import CheckedFile
from streamconv.formats.pickle_data import MAX_OPCODES, Call, Name, read_pickle
from streamconv.formats.signatures import OLD_PYTORCH, SIGNATURE_BYTES, not_as_named, other_format
from streamconv.formats.small_reads import read_each
from streamconv.formats.views import Extent, StoredArray
from streamconv.storage import File
from streamconv.storage.reader import FileReader

MAX_INDEX_BYTES = 1 * MIB  # For the zip's directory, and for the pickle. A 65B model's are under 100 KB.

_FLOATS = {
    "torch.BFloat16Storage": DType.BF16,
    "torch.HalfStorage": DType.F16,
    "torch.FloatStorage": DType.F32,
    "torch.DoubleStorage": DType.F64,
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the lengths of the name and the extra field.
_ZIP_SIGNATURE, _END_SIGNATURE = b"PK\x03\x04", b"PK\x05\x06"
_LONGEST_END = 1024  # The record that ends a zip file has 22 bytes, and PyTorch adds no comment to it.
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_PLAIN_CLASSES = (Name("torch.Tensor"), Name("torch.nn.parameter.Parameter"))
_SAVE_AGAIN = "Load it with torch.load, and save it again with torch.save"
_SAVE_ONLY_WEIGHTS = "Load the whole model, and save it with save_pretrained, or save its state_dict()"
_TOO_MANY = f"is over the limit of {MAX_INDEX_BYTES // MIB} MiB. No supported model has that many tensors"


class _DirectoryReader(FileReader):
    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise InputError(f"the zip directory of {self._file.name} {_TOO_MANY}")
        return super().read(size)


class _PickledTensor(NamedTuple):
    """`first` and `strides` count values."""

    kind: str  # Its storage's class, or its dtype.
    member: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_readable(self) -> bool:
        """Any other tensor is no weight, so only its name, kind and shape will be looked at."""
        return self.kind in _FLOATS and len(self.shape) <= 2 and 0 not in self.shape


def read_torch_file(file: File, budget: Budget) -> dict[str, StoredArray]:
    head = file.read(0, SIGNATURE_BYTES)
    if other_format(head) == OLD_PYTORCH:
        raise InputError(f"{file.name} is {OLD_PYTORCH}, which streamconv does not read. {_SAVE_AGAIN}")
    if not head.startswith(_ZIP_SIGNATURE):
        raise InputError(f"{file.name} is {not_as_named(head, 'a PyTorch file')}")
    return _Archive(file, budget).arrays()


class _Archive:
    def __init__(self, file: File, budget: Budget) -> None:
        self._file, self._budget = file, budget
        self._without_gaps = AssembledFile(file.name, [file])
        try:
            with zipfile.ZipFile(_DirectoryReader(file)) as archive:
                self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, io.UnsupportedOperation, struct.error, ValueError):
            if _END_SIGNATURE in file.read(max(file.size - _LONGEST_END, 0), _LONGEST_END):
                raise self._damaged("its zip directory cannot be read") from None
            raise InputError(
                f"{file.name} is cut short: it lacks the directory with which every PyTorch file ends. If it "
                "is still being saved or downloaded, wait for that. Otherwise fetch it again"
            ) from None

    def _damaged(self, fault: str) -> InputError:
        return InputError(f"{self._file.name} is damaged: {fault}. Fetch it again, or save the model again")

    def _member(self, name: str) -> tuple[File, Extent]:
        """Its place, and the file through which to read it."""
        member = self._members.get(name)
        if member is None:
            raise self._damaged(f"it refers to {name[:80]}, which its zip directory does not list")
        if member.compress_type != zipfile.ZIP_STORED:
            raise InputError(
                f"{self._file.name} has been compressed, and streamconv has to seek in it. {_SAVE_AGAIN}"
            )
        if 0 <= member.header_offset <= self._file.size - _LOCAL_HEADER.size:
            signature, *lengths = _LOCAL_HEADER.unpack(
                self._file.read(member.header_offset, _LOCAL_HEADER.size)
            )
            start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
            end = start + member.file_size
            if signature == _ZIP_SIGNATURE and end <= self._file.size:
                file = CheckedFile(self._file, start, end, member.CRC) if member.CRC else self._file
                return file, Extent(start, member.file_size)
        raise self._damaged(f"{name[:80]} is not where its zip directory says")

    def _content(self, name: str) -> bytes:
        file, (offset, length) = self._member(name)
        if length > MAX_INDEX_BYTES:
            raise InputError(f"the {name} in {self._file.name} {_TOO_MANY}")
        return file.read(offset, length)

    def _state_dict(self) -> dict[str, Any]:
        name = self._file.name
        if "data.pkl" not in self._members:
            raise InputError(f"{name} is a zip archive that torch.save did not write. Unpack it first")
        if "byteorder" in self._members and self._content("byteorder") != b"little":
            raise InputError(
                f"{name} does not hold little-endian values. {_SAVE_AGAIN} on an x86 or ARM machine"
            )
        pickle = self._content("data.pkl")
        self._budget.require(100 * min(len(pickle), MAX_OPCODES), f"reading {name}")
        try:
            state = read_pickle(pickle)
        except ValueError as error:
            raise InputError(f"the list of tensors in {name} cannot be read: {str(error)[:300]}") from None
        if not isinstance(state, dict):
            raise InputError(f"{name} holds no dict of tensors. {_SAVE_ONLY_WEIGHTS}")
        return state

    def arrays(self) -> dict[str, StoredArray]:
        tensors = {}
        for name, value in self._state_dict().items():
            try:
                tensors[name] = _tensor(value)
            except (TypeError, ValueError, AttributeError, LookupError):
                raise InputError(
                    f"{self._file.name}: {name[:200]} is not a plain tensor. The file may hold more than "
                    f"weights, or quantized ones, or a save that was not gathered. {_SAVE_ONLY_WEIGHTS}"
                ) from None
        members = list(dict.fromkeys(tensor.member for tensor in tensors.values() if tensor.is_readable))
        storages = dict(zip(members, read_each(self._member, members, self._file), strict=True))
        return {name: self._array(name, tensor, storages) for name, tensor in tensors.items()}

    def _array(
        self, name: str, tensor: _PickledTensor, storages: dict[str, tuple[File, Extent]]
    ) -> StoredArray:
        dtype = _FLOATS.get(tensor.kind)
        if dtype is None or not tensor.is_readable:
            return StoredArray(self._file, tensor.shape, dtype.label if dtype else tensor.kind[:80], ())
        (file, storage), size = storages[tensor.member], dtype.itemsize
        rows, columns = (1, 1, *tensor.shape)[-2:]
        row_step, column_step = (size * stride for stride in (0, 0, *tensor.strides)[-2:])
        piece = Piece(file, storage.offset + tensor.first * size, size, rows, columns, row_step, column_step)
        if piece.offset + piece.span > storage.offset + storage.length:
            raise InputError(
                f"{self._file.name} holds too few values for the shape of {name[:200]}. FSDP leaves such a "
                "file when a model is saved without gathering its weights; if so, gather them and save again"
            )
        column_major = piece.lies_by_columns
        if column_major:
            piece = piece.transposed()
        extent = Extent(piece.offset, piece.span)
        if not piece.is_row_major:
            file, extent = self._without_gaps, Extent(*self._without_gaps.append([piece]))
        return StoredArray(file, tensor.shape, dtype.label, (extent,), column_major)


def _tensor(call: Any) -> _PickledTensor:
    """Raises one of Python's own errors for anything but a plain tensor. Its attributes do not matter."""
    if call.function in _PARAMETERS:
        call = call.arguments[0]
    if call.function == "torch._tensor._rebuild_from_type_v2" and call.arguments[1] in _PLAIN_CLASSES:
        call = Call(call.arguments[0].dotted, call.arguments[2])
    storage, first, shape, strides, _, _, *more = call.arguments
    kind, key = storage[1].dotted, storage[2]
    if call.function == "torch._utils._rebuild_tensor_v3":  # For the newer dtypes, such as float8.
        kind = more.pop(0).dotted
    elif call.function != "torch._utils._rebuild_tensor_v2":
        raise TypeError
    are_counts = all(type(number) is int and number >= 0 for number in (first, *shape, *strides))
    # The last argument holds flags, such as that the stored values are negated.
    if not (isinstance(key, str) and len(shape) == len(strides) <= 8 and are_counts) or any(more):
        raise TypeError
    return _PickledTensor(kind, f"data/{key}", first, tuple(shape), tuple(strides))
