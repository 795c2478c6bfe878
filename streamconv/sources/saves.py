"""One save of a trainer: its file's name, the metadata beside it, and the step that it holds.

A trainer writes the metadata first and the weights after it, each in place. So the metadata can be ahead
of the weights: for as long as a save takes, and for good if the trainer dies in between.
"""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from streamconv.basics.errors import InputError, StorageError
from streamconv.settings.metadata import MAX_METADATA_BYTES, Metadata, parse_metadata
from streamconv.storage import File, locations, open_file, open_if_present

TRAINER_NAME = re.compile(r"(?P<value>value_)?streaming_(?P<kind>params|train_state)(?:_(?P<step>\d{1,18}))?")
STEP_FOLDER = re.compile(r"(?:checkpoint|milestone)_(\d{1,18})")

# Copying a run can leave its metadata a moment newer than its weights. Two saves are minutes apart.
_SECONDS_OF_COPYING = 5
_SECONDS_OF_A_SAVE = 3600


def step_in_name(checkpoint: str) -> int | None:
    name = TRAINER_NAME.fullmatch(locations.base_name(checkpoint))
    if name is None:
        return None
    folder = STEP_FOLDER.fullmatch(locations.base_name(locations.parent(checkpoint)))
    number = name["step"] or (folder and folder[1])
    return int(number) if number else None


def step_of(checkpoint: File, own_step: int | None, metadata: Metadata | None) -> int | None:
    """`own_step` is the counter in a train state. Returns None where the step cannot be known."""
    in_name = step_in_name(checkpoint.location)
    if in_name is not None:
        return in_name
    # Tulu's PPO numbers its saves by rollouts, while its train state counts updates.
    if own_step is not None and not (metadata and "ppo_epochs" in metadata.flags):
        return own_step
    if metadata is None or is_left_over(checkpoint.location, metadata):
        return None
    if (
        metadata.saved_at
        and checkpoint.modified
        and metadata.saved_at > checkpoint.modified + _SECONDS_OF_COPYING
    ):
        return None
    return metadata.step


def is_left_over(checkpoint: str, metadata: Metadata | None) -> bool:
    """Whether these are params from before the run began to save train states in their place."""
    name = locations.base_name(checkpoint)
    if not name.endswith("streaming_params") or step_in_name(checkpoint) is not None:
        return False
    if metadata and metadata.flags.get("checkpointer.save_optimizer_state") is False:
        return False
    train_state = locations.child(locations.parent(checkpoint), name.replace("params", "train_state"))
    return open_if_present(train_state) is not None


class Launch(NamedTuple):
    """One start of a trainer. All its saves have the same flags in their metadata."""

    loaded: str  # Its --load_checkpoint.
    flags: str

    @property
    def resumes(self) -> bool:
        return self.loaded.startswith("trainstate::")


def launch_of(metadata: Metadata | None) -> Launch | None:
    if metadata is None or not metadata.flags:
        return None
    plain = sorted(
        f"{key}={value}" for key, value in metadata.flags.items() if isinstance(value, (str, int, float))
    )
    return Launch(str(metadata.flags.get("load_checkpoint") or "")[:200], repr(plain))


def is_recent(modified: float | None) -> bool:
    """Whether a save that touched a file at this time may still be going on."""
    return modified is None or time.time() - modified < _SECONDS_OF_A_SAVE


def load_metadata(location: str) -> Metadata:
    """It is known by its file's name alone, as that name gets published."""
    content = open_file(location).read_whole(MAX_METADATA_BYTES, "metadata")
    return parse_metadata(content, locations.base_name(location))


def metadata_beside(checkpoint: str) -> list[str]:
    """Where it may be: in a milestone's own file, or else in the run's, which describes the same model."""
    step = step_in_name(checkpoint)
    names = ["metadata.pkl"] if step is None else [f"metadata_{step}.pkl", "metadata.pkl"]
    return [locations.child(locations.parent(checkpoint), name) for name in names]


def find_metadata(checkpoint: str) -> Metadata | None:
    for location in metadata_beside(checkpoint):
        try:
            file = open_if_present(location)
            content = file.read_whole(MAX_METADATA_BYTES, "metadata") if file else b""
        except (StorageError, InputError) as error:
            error.add("It may hold the model's settings: give a copy with --metadata, or pass --no-metadata")
            raise
        if file:
            return parse_metadata(content, locations.base_name(location), file.modified)
    return None
