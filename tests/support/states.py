"""The promise about an interrupted conversion, as a check on a folder's files."""

import json

INDEX = "model.safetensors.index.json"
# In transformers' order of preference.
ENTRY_POINTS = ("model.safetensors", INDEX, "pytorch_model.bin")


def visible(files):
    return {name: content for name, content in files.items() if not name.startswith(".")}


def without_proof(files):
    """In a bucket and on the Hub, a finished folder also holds what lets a repeat skip reading it."""
    return {name: content for name, content in files.items() if name != ".streamconv-proof"}


def _what_loads(files):
    entry = next((name for name in ENTRY_POINTS if name in files), None)
    if entry is None:
        return None
    names = {entry, *(name for name in files if name.endswith(".json") and name != INDEX)}
    if entry == INDEX:
        names |= set(json.loads(files[INDEX])["weight_map"].values())
    return {name: files[name] for name in names} if names <= files.keys() else None


def assert_old_new_or_nothing(files, old, new):
    files = visible(files)
    assert _what_loads(files) in (None, _what_loads(old), _what_loads(new))
    # Some servers load every *.safetensors with config.json, and never read the index.
    weights = {name: content for name, content in files.items() if name.endswith(".safetensors")}
    if weights:
        loaded = {*weights.items(), ("config.json", files.get("config.json"))}
        assert loaded <= old.items() or loaded <= new.items()
