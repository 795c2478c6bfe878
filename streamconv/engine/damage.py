"""Completing the check of a source's checksums (see formats/crc.py), where reading its values has not.

A checksum covers one storage of a PyTorch file. That is usually one tensor, and a shard is finished only once
its storages have passed. Where shards share a storage, the last of them answers for all of it. The others
can then be finished first, but not published, as every later attempt still has that last shard to write.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from streamconv.engine.plan import Shard, Tensor
from streamconv.formats.assembled import checked_files
from streamconv.formats.crc import CheckedFile
from streamconv.formats.views import View

# For each storage, by its key, the name of the shard that answers for it.
LastShards = dict[tuple[str, int], str]


def last_shards(shards: Iterable[Shard]) -> LastShards:
    return {storage.key: shard.name for shard in shards for storage in storages_of(shard.tensors)}


def storages_of(tensors: Iterable[Tensor]) -> Iterator[CheckedFile]:
    for tensor in tensors:
        factors = (tensor.product.up, tensor.product.down) if tensor.product else ()
        for weight in (*tensor.terms, *factors):
            yield from storages_behind(weight.view)


def storages_behind(view: View) -> Iterator[CheckedFile]:
    for extent in view.extents:
        yield from checked_files(view.file, *extent)


def refuse_damaged(tensors: Iterable[Tensor]) -> None:
    for storage in storages_of(tensors):
        storage.check_rest()
