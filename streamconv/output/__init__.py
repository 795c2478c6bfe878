"""Whole or absent: shards wait out of sight, and are published together."""

from __future__ import annotations

from streamconv.output.destination import Destination, Output
from streamconv.output.folder import FolderDestination
from streamconv.storage import Folder, locations, open_folder, open_writable_folder, require_extra

__all__ = ["Destination", "Output", "folder_destination", "open_output"]


def open_output(location: str) -> Folder:
    """To look at, before any work. Refuses a place that cannot be written to."""
    if locations.scheme_of(location) != "hf":
        return open_writable_folder(location)
    require_extra(location)
    from streamconv.storage.remote.hub_branch import Branch

    Branch.at(location)
    return open_folder(location)


def folder_destination(location: str, output: Output, card: bytes) -> Destination:
    """`card` is a README for the Hub."""
    if locations.scheme_of(location) != "hf":
        return FolderDestination(open_writable_folder(location), output)
    from streamconv.output.hub import HubDestination

    return HubDestination(location, output, card)
