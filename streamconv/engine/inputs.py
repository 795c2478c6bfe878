"""The open files that a conversion reads: the source, and the base if the source is a diff."""

from __future__ import annotations

from dataclasses import dataclass

from streamconv.formats.matrix import Extent, Matrix
from streamconv.plan import Tensor
from streamconv.storage import File


@dataclass(frozen=True)
class Inputs:
    source: File
    base: File | None

    @property
    def files(self) -> list[File]:
        return [self.source] if self.base is None else [self.source, self.base]

    @property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.files)

    @property
    def read_memory(self) -> int:
        return max(file.read_memory for file in self.files)

    def matrices(self, tensor: Tensor) -> list[tuple[File, Matrix]]:
        terms = [tensor.source] if tensor.base is None else [tensor.source, tensor.base]
        return list(zip(self.files, terms, strict=True))

    def extents(self, tensor: Tensor, rows: range) -> list[tuple[File, Extent]]:
        return [
            (file, extent) for file, matrix in self.matrices(tensor) for extent in matrix.extents_of(rows)
        ]

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
