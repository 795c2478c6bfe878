"""What every reader returns: a model's arrays, and what its own files say of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from streamconv.basics.errors import InputError, SourceChangedError
from streamconv.families import Family
from streamconv.families.matching import Naming
from streamconv.formats.views import StoredArray
from streamconv.settings.facts import FactReader
from streamconv.settings.hf_config import Config
from streamconv.settings.questions import Question
from streamconv.storage import File, Folder, locations
from streamconv.weights.recipe import Adapter

Arrays = Mapping[str, StoredArray]


@dataclass(frozen=True, kw_only=True)
class Source:
    location: str
    name: str  # For messages.
    layout: str  # The word by which `inspect` shows its format. Nothing else goes by it.
    naming: Naming
    arrays: Arrays
    files: tuple[File, ...]  # Those that hold the arrays.
    facts: FactReader
    unread_keys: Callable[[Family], list[Question]]
    questions: tuple[Question, ...] = ()  # About its weights, such as a file of them that was not read.
    adapter: Adapter | None = None  # If some of the arrays are to be added to a model's weights.
    config: Config | None = None  # Its config.json, or the JSON that `to-easylm` left beside it.
    folder: Folder | None = None  # Where its tokenizer and its generation config would be.
    given_folder: str | None = None  # The folder that the user named, where its licence would be.
    small_files: tuple[str, ...] = ()  # The locations of its other files, which must not be lost.
    skipped: Mapping[str, int] = field(default_factory=dict)  # The bytes of each part that is no weight.
    step: int | None = None
    is_train_state: bool = False
    stack_axis: object = None  # The axis on which its trainer says that the layers are stacked.
    damage: InputError | None = None  # Why only some of its arrays could be listed.
    notes: tuple[str, ...] = ()

    @property
    def is_adapter(self) -> bool:
        """Whether it has no weights of its own."""
        return self.adapter is not None and len(self.adapter.names) == len(self.arrays)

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
