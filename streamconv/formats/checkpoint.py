"""One pass over a checkpoint's headers gives its catalog. No tensor data is read.

streaming   record record ...        record = [key parts, bin(leaf)]
plain flax  {key: {key: ... leaf}}
leaf        ext 1 or 3 of [shape, dtype name, bin(data)], a scalar, an empty map, or
            {"__msgpack_chunked_array__": true, "shape": {"0": n, ...}, "chunks": {"0": ext 1, ...}}
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field

import msgpack

from streamconv.basics.dtypes import BY_LABEL
from streamconv.basics.errors import InputError
from streamconv.basics.memory import MANY_TENSORS, Budget, BudgetError
from streamconv.formats.cursor import EXT_TAGS, MAP_TAGS, Cursor, CutShort, Malformed, OverLimit
from streamconv.formats.signatures import SIGNATURE_BYTES, foreign_kind
from streamconv.formats.views import Extent, StoredArray
from streamconv.storage import File

MAX_RECORDS = 20_000  # A 405B model has about 1,140 tensors, and four times that in a train state.
MAX_CHUNKS = 20_000  # flax cuts at 1 GiB, so a 405B train state has fewer than 10,000.
MAX_KEY_BYTES = 512  # Real keys are under 100.
MAX_NESTING = 32  # Optimizer state nests about 12 deep.
MAX_RANK = 8  # Stacked layers have rank 3.

_RECORD_TAG = 0x92
_ARRAY_EXT_TYPES = (1, 3)
CHUNKED_MARKER = "__msgpack_chunked_array__"
_GIVE_A_CHECKPOINT = "Give the file that the trainer saved, usually streaming_params or streaming_train_state"

Key = tuple[str, ...]


@dataclass
class Catalog:
    """The weights are under their names without the `params` prefixes, joined by slashes."""

    layout: str
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    step: int | None = None
    optimizer_bytes: int = 0
    damage: str | None = None  # Why the walk stopped early, if it did.
    # Whether that is because the file is empty or ends inside a record, as while it is being saved. One
    # that ends between two records parses cleanly, and only the missing names show it.
    is_cut_short: bool = False


def starts_like_a_checkpoint(head: bytes) -> bool:
    """A record opens with a list of keys and a map with a key, and every key is a short string."""
    if len(head) < 3 or foreign_kind(head):
        return False
    if head[0] == _RECORD_TAG:
        return head[1] >> 4 == 0x9 and head[2] >> 5 == 0b101
    return head[0] in MAP_TAGS and head[1] >> 5 == 0b101


def read_catalog(file: File, budget: Budget) -> Catalog:
    return _Walk(file, budget).run()


def read_step(file: File, budget: Budget) -> int | None:
    """A train state's own step. The trainers write it first, and no record after it is read."""
    return _Walk(file, budget).run(only_to_step=True).step


def first_name(file: File) -> str:
    """That of a streaming checkpoint's first record. Empty for any other file."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(file.read(0, 1024))
    with suppress(ValueError, TypeError, msgpack.UnpackException):
        unpacker.read_array_header()
        return "/".join(unpacker.unpack())
    return ""


class _Walk:
    def __init__(self, file: File, budget: Budget) -> None:
        self._head = file.read(0, SIGNATURE_BYTES)
        self._budget = budget
        self._file = file
        self._streaming = self._head[:1] == bytes([_RECORD_TAG])
        self._cursor = Cursor(file)
        self._catalog = Catalog("streaming" if self._streaming else "flax")
        self._key: Key = ()
        self._records = 0
        self._chunks = 0

    def run(self, only_to_step: bool = False) -> Catalog:
        name = self._file.name
        if not self._head:
            return Catalog("streaming", damage=f"{name} is {foreign_kind(b'')}", is_cut_short=True)
        if kind := foreign_kind(self._head):
            raise InputError(f"{name} is {kind}")
        if not self._streaming and self._head[0] not in MAP_TAGS:
            raise self._not_a_checkpoint()
        try:
            if self._streaming:
                while self._cursor.position < self._file.size:
                    self._record()
                    if only_to_step and self._catalog.step is not None:
                        break
            else:
                self._node(())
                self._expect_end(self._file.size)
        except CutShort:
            if len(self._head) >= 3 and not starts_like_a_checkpoint(self._head):
                raise self._not_a_checkpoint() from None
            self._catalog.is_cut_short = True
            self._catalog.damage = (
                f"{name} is cut short: it ends at byte {self._file.size:,}, {self._place()}. If it is still "
                "being saved or downloaded, wait for that. Otherwise fetch it again or use another checkpoint"
            )
        except OverLimit as fault:
            self._catalog.damage = (
                f"{name} is beyond what streamconv reads: {self._place()}, {fault}. No checkpoint of a "
                "supported model comes near that limit, so check that this is the right file"
            )
        except Malformed as fault:
            advice = (
                "The arrays before that are sound, so it may be damaged. If it is a copy, fetch it again"
                if self._catalog.arrays
                else _GIVE_A_CHECKPOINT
            )
            self._catalog.damage = (
                f"{name} does not have the format of an EasyLM checkpoint near byte "
                f"{self._cursor.position:,}: {self._place()}, {fault}. {advice}"
            )
        return self._catalog

    def _not_a_checkpoint(self) -> InputError:
        return InputError(
            f"{self._file.name} is not an EasyLM checkpoint: it does not start with a msgpack record. "
            f"{_GIVE_A_CHECKPOINT}"
        )

    def _place(self) -> str:
        return f"in or just after {'/'.join(self._key)}" if self._key else "in its first record"

    def _expect_end(self, end: int) -> None:
        if self._cursor.position != end:
            raise Malformed("a stated length does not fit its contents")

    def _enter(self, key: object) -> Key:
        self._records += 1
        if self._records > MAX_RECORDS:
            raise OverLimit(f"the records pass the limit of {MAX_RECORDS:,}")
        if not isinstance(key, tuple) or not key or not all(isinstance(part, str) for part in key):
            raise Malformed("a key is not made of strings")
        if len(key) > MAX_NESTING:
            raise OverLimit(f"a key nests deeper than the limit of {MAX_NESTING}")
        if len("/".join(key).encode()) > MAX_KEY_BYTES:
            raise OverLimit(f"a key is over the limit of {MAX_KEY_BYTES} bytes")
        self._key = key
        return key

    def _record(self) -> None:
        if self._cursor.array_header() != 2:
            raise Malformed("a record is not a pair")
        key = self._enter(self._cursor.value())
        length = self._cursor.bin_header()
        end = self._cursor.position + length
        if key[0] == "opt_state":
            self._cursor.skip(length)
            self._catalog.optimizer_bytes += length
        else:
            self._node(key)
            self._expect_end(end)

    def _node(self, key: Key) -> None:
        start, tag = self._cursor.position, self._cursor.next_tag()
        if tag in EXT_TAGS:
            self._keep(key, self._array(), start)
        elif tag not in MAP_TAGS:
            self._keep(key, self._cursor.value(), start)
        else:
            count = self._cursor.map_header()
            for index in range(count):
                name = self._cursor.value()
                if (name, index, count) == (CHUNKED_MARKER, 0, 3):
                    self._keep(key, self._chunked_array(), start)
                    return
                self._node(self._enter((*key, name)))

    def _keep(self, key: Key, leaf: object, start: int) -> None:
        if key[:1] == ("opt_state",):
            self._catalog.optimizer_bytes += self._cursor.position - start
        elif key == ("step",):
            self._catalog.step = self._counter(leaf)
        elif leaf is not None:
            name = "/".join(key).removeprefix("params/").removeprefix("params/")
            if name in self._catalog.arrays:
                raise Malformed(f"the weight {name} is repeated")
            scalar = StoredArray(self._file, (), type(leaf).__name__, ())
            self._catalog.arrays[name] = leaf if isinstance(leaf, StoredArray) else scalar
            if len(self._catalog.arrays) == MANY_TENSORS:
                self._require_memory()

    def _require_memory(self) -> None:
        """No header says how many arrays follow. Unless the most that we allow would fit, count them."""
        try:
            self._budget.require_for_tensors(MAX_RECORDS)
        except BudgetError:
            counting = _CountingWalk(self._file, self._budget)
            counting.run()
            self._budget.require_for_tensors(counting.count)

    def _counter(self, leaf: object) -> int | None:
        if isinstance(leaf, StoredArray) and leaf.shape == () and leaf.dtype in ("int32", "int64"):
            offset, length = leaf.extents[0]
            return int.from_bytes(self._file.read(offset, min(length, 8)), "little")
        return leaf if isinstance(leaf, int) else None

    def _array(self) -> StoredArray:
        ext_type, length = self._cursor.ext_header()
        end = self._cursor.position + length
        if ext_type not in _ARRAY_EXT_TYPES or self._cursor.array_header() != 3:
            raise Malformed("a value is not a flax array")
        shape, dtype = _checked_shape(self._cursor.value()), self._cursor.value()
        if not isinstance(dtype, str) or len(dtype) > MAX_KEY_BYTES:
            raise Malformed("a dtype is not a name")
        data_length = self._cursor.bin_header()
        if dtype in BY_LABEL and data_length != math.prod(shape) * BY_LABEL[dtype].itemsize:
            raise Malformed(f"{data_length:,} bytes do not fit {dtype} of shape {list(shape)}")
        extent = Extent(self._cursor.position, data_length)
        self._cursor.skip(data_length)
        self._expect_end(end)
        return StoredArray(self._file, shape, dtype, (extent,))

    def _chunked_array(self) -> StoredArray:
        self._cursor.value()
        sizes: object = None
        chunks: dict[str, StoredArray] = {}
        for _ in range(2):
            if self._cursor.value() == "shape":
                sizes = self._cursor.value()
                continue
            count = self._cursor.map_header()
            self._chunks += count
            if self._chunks > MAX_CHUNKS:
                raise OverLimit(f"the chunks pass the limit of {MAX_CHUNKS:,}")
            chunks = {str(self._cursor.value()): self._array() for _ in range(count)}
        if not isinstance(sizes, dict) or not chunks or set(chunks) != set(map(str, range(len(chunks)))):
            raise Malformed("a chunked array lacks its shape or a chunk")
        shape = _checked_shape(tuple(sizes.get(str(axis)) for axis in range(len(sizes))))
        ordered = [chunks[str(index)] for index in range(len(chunks))]
        elements = sum(math.prod(chunk.shape) for chunk in ordered)
        if elements != math.prod(shape) or len({chunk.dtype for chunk in ordered}) != 1:
            raise Malformed(f"the chunks do not add up to one array of shape {list(shape)}")
        extents = tuple(chunk.extents[0] for chunk in ordered)
        return StoredArray(self._file, shape, ordered[0].dtype, extents)


class _CountingWalk(_Walk):
    count = 0

    def _keep(self, key: Key, leaf: object, start: int) -> None:
        if key[:1] != ("opt_state",) and leaf is not None:
            self.count += 1


def _checked_shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, tuple) or not all(type(size) is int and size >= 0 for size in shape):
        raise Malformed("a shape is not a list of sizes")
    if len(shape) > MAX_RANK:
        raise OverLimit(f"an array's rank is over the limit of {MAX_RANK}")
    return shape
