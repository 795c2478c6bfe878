"""Writing OUTPUT so that it is whole or absent: shards wait out of sight, and are published together.

writing.py has the steps, which are the same everywhere. folder.py, hub.py and single_file.py each carry
them out for one kind of OUTPUT.
"""

from __future__ import annotations

from streamconv.output.destination import Destination, Output
from streamconv.output.folder import FolderDestination
from streamconv.storage import Folder, locations, open_folder, open_writable_folder
from streamconv.storage.remote.objects import remote_object

__all__ = ["Destination", "Output", "folder_destination", "open_output"]


def open_output(location: str) -> Folder:
    """Open OUTPUT for a look before any work is done. Refuses a place that cannot be written to."""
    if locations.scheme_of(location) != "hf":
        return open_writable_folder(location)
    remote_object(location)  # This names the extra, if it is missing.
    from streamconv.storage.remote.hub_branch import Branch

    Branch(location)
    return open_folder(location)


def folder_destination(location: str, output: Output) -> Destination:
    if locations.scheme_of(location) != "hf":
        return FolderDestination(open_writable_folder(location), output)
    from streamconv.output.hub import HubDestination

    return HubDestination(location, output)
