"""Files near a checkpoint that the user may have meant to give. They are named, and never used unasked."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streamconv.basics.errors import SettingError, StreamconvError, some_of
from streamconv.basics.sizes import KIB
from streamconv.settings.metadata import Metadata
from streamconv.settings.options import CheckedOptions
from streamconv.sources.source import Source
from streamconv.storage import File, locations, open_folder
from streamconv.tokenizer import VOCABULARY_FILES, folder_beside

_MOST_FILES, _LARGEST_CONFIG = 20, 256 * KIB
_HEAD_COUNT = re.compile(rb'"(num_attention_heads|n_heads?)"')


def _neighbours(source: Source, pattern: str) -> list[tuple[str, File]]:
    """In the checkpoint's folder and the one above."""
    found: list[tuple[str, File]] = []
    near = locations.parent(source.location)
    for location in dict.fromkeys((near, locations.parent(near)) if source.is_checkpoint else ()):
        with suppress(StreamconvError, OSError):  # Not every place can be listed.
            folder = open_folder(location)
            names = [name for name in sorted(folder.files()) if re.fullmatch(pattern, name)]
            found += ((name, folder.open(name)) for name in names[:_MOST_FILES])
    return found


@contextmanager
def naming_settings_nearby(source: Source, options: CheckedOptions) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        if error.is_open and not (options.config or options.base or options.metadata or options.no_metadata):
            with suppress(StreamconvError, OSError):
                if offers := _offers_of_settings(source):
                    error.add(f"If a file nearby describes this model, pass it: {some_of(offers)}")
        raise


def _offers_of_settings(source: Source) -> list[str]:
    offers = []
    for name, file in _neighbours(source, r".*\.json|metadata.*\.pkl"):
        if any(locations.is_same_file(file.location, used) for used in source.small_files):
            continue
        if name.endswith(".pkl"):
            offers.append(f"--metadata {file.name}")
        elif file.size <= _LARGEST_CONFIG and _HEAD_COUNT.search(file.read(0, file.size)):
            offers.append(f"--config {file.name}")
    return offers


def tokenizer_nearby(source: Source, metadata: Metadata | None) -> str | None:
    """One that lies beside the checkpoint, or else the one that its run was given."""
    with suppress(StreamconvError, OSError):
        if source.is_checkpoint and open_folder(folder_beside(source.location)).files():
            return folder_beside(source.name)
    if found := _neighbours(source, "|".join(map(re.escape, VOCABULARY_FILES))):
        name, file = found[0]
        return file.name if name.startswith("tokenizer.model") else locations.parent(file.name)
    return metadata.tokenizer_location if metadata else None
