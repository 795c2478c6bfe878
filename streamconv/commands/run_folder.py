"""Finding the checkpoint that a user means, and the metadata that the trainer saved beside it."""

from __future__ import annotations

import re
from contextlib import closing

from streamconv.errors import InputError, StorageError, some_of
from streamconv.formats.checkpoint import starts_like_a_checkpoint
from streamconv.formats.hf_folder import is_weight_file
from streamconv.formats.pickle_data import read_pickle
from streamconv.formats.signatures import SIGNATURE_BYTES, bad_download
from streamconv.llama.metadata import Metadata, interpret_metadata
from streamconv.sizes import MIB
from streamconv.storage import Folder, is_folder, locations, open_folder, read_if_present, read_whole

MAX_METADATA_BYTES = 1 * MIB  # EasyLM's is 8 KB.

# Users often give the wrong one of these, so the bytes decide what the file is.
_LOAD_PREFIX = re.compile(r"(?i)(params|trainstate_params|trainstate|flax_params|flax)::")
_TRAINER_NAME = re.compile(r"streaming_(?:params|train_state)(?:_(\d{1,18}))?")
_ORBAX_MARKERS = {"_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "_sharding", "commit_success.txt"}
_MOST_FILES_TO_OPEN = 100


def find_checkpoint(given: str) -> str:
    prefix = _LOAD_PREFIX.match(given)
    location = locations.normalize(given[prefix.end() :]) if prefix else given
    if not location:
        raise InputError(f"{given} lacks the path after its prefix")
    if not is_folder(location):
        return location
    folder = open_folder(location)
    files = sorted(folder.files())
    found = [name for name in files if _TRAINER_NAME.fullmatch(name)]
    found = found or [name for name in files[:_MOST_FILES_TO_OPEN] if _is_checkpoint(folder, name)]
    if len(found) == 1:
        return locations.child(location, found[0])
    if found:
        raise InputError(f"{location} holds several checkpoints; give one of them: {some_of(found, 50)}")
    subfolders = sorted(name for name in folder.subfolders() if not name.startswith("."))
    if any(map(is_weight_file, files)):
        raise InputError(
            f"{location} is already a converted Hugging Face folder, which transformers loads as it is. "
            "SOURCE is the EasyLM checkpoint, and comes before OUTPUT"
        )
    if _ORBAX_MARKERS.intersection(files):
        raise InputError(
            f"{location} is an Orbax checkpoint, which streamconv cannot read. Restore it with Orbax and "
            "save the parameters with flax.serialization.msgpack_serialize"
        )
    hint = f"; try one of its subfolders: {some_of(subfolders)}" if subfolders else ""
    raise InputError(f"{location} holds no EasyLM checkpoint, such as streaming_params{hint}")


def _is_checkpoint(folder: Folder, name: str) -> bool:
    with closing(folder.open(name)) as file:
        return starts_like_a_checkpoint(file.read(0, SIGNATURE_BYTES))


def step_in_name(checkpoint: str) -> int | None:
    match = _TRAINER_NAME.fullmatch(locations.base_name(checkpoint))
    return int(match[1]) if match and match[1] else None


def load_metadata(location: str) -> Metadata:
    return parse_metadata(read_whole(location, MAX_METADATA_BYTES, "metadata"), location)


def find_metadata(checkpoint: str) -> Metadata | None:
    """A milestone's own metadata, or else the run's, which describes the same model."""
    step = step_in_name(checkpoint)
    for name in ["metadata.pkl"] if step is None else [f"metadata_{step}.pkl", "metadata.pkl"]:
        try:
            content = read_if_present(
                locations.child(locations.parent(checkpoint), name), MAX_METADATA_BYTES, "metadata"
            )
        except (StorageError, InputError) as error:
            raise type(error)(
                f"{error}. It may hold the model's settings: give a copy with --metadata, "
                "or pass --no-metadata"
            ) from None
        if content is not None:
            return parse_metadata(content, name)
    return None


def parse_metadata(content: bytes, name: str) -> Metadata:
    kind = bad_download(content)
    try:
        if not kind:
            return interpret_metadata(read_pickle(content), name)
    except ValueError as error:
        kind = f"damaged ({str(error)[:200]})"
    raise InputError(f"{name} is {kind}. Or pass --no-metadata to ignore it")
