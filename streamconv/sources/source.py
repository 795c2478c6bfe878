"""A model's arrays and what its own files say of them, whichever format it is stored in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from streamconv.basics.errors import SourceChangedError
from streamconv.families.matching import Naming
from streamconv.formats.checkpoint import Catalog
from streamconv.formats.views import StoredArray
from streamconv.settings.hf_config import Config
from streamconv.settings.meta_params import MetaParams
from streamconv.storage import File, Folder, locations
from streamconv.weights.lora import is_factor
from streamconv.weights.peft import PeftConfig

Arrays = Mapping[str, StoredArray]


@dataclass(frozen=True)
class Source:
    location: str
    name: str  # For messages.
    layout: str  # "streaming", "flax", "safetensors", "pytorch", "meta" or "peft".
    naming: Naming
    arrays: Arrays
    files: tuple[File, ...]  # Those that hold the arrays.
    # A folder's config.json or params.json, or the JSON that `to-easylm` left beside a checkpoint.
    config: Config | MetaParams | None
    small_files: tuple[str, ...] = ()  # Where the other files that belong to it are, if it has them.
    skipped: Mapping[str, int] = field(default_factory=dict)  # The bytes of each part that is no weight.
    catalog: Catalog | None = None  # Of a checkpoint.
    folder: Folder | None = None  # Of any other source.
    is_tied: bool = False  # Whether a folder's config ties the head to the embedding.
    peft: PeftConfig | None = None  # Of a PEFT adapter.

    @property
    def is_checkpoint(self) -> bool:
        return self.catalog is not None

    @property
    def is_adapter(self) -> bool:
        return self.peft is not None or (bool(self.arrays) and all(map(is_factor, self.arrays)))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def published_name(self) -> str:
        """Without its path, which is nobody else's business."""
        return locations.base_name(self.location)


def refuse_changed(files: Iterable[File]) -> None:
    for file in files:
        if file.has_changed():
            raise SourceChangedError.of(file.name)
