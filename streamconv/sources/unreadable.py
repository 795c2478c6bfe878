"""What to say of a folder that holds no model that we can read."""

from __future__ import annotations

import re
from collections.abc import Mapping

from streamconv.basics.errors import InputError, some_of
from streamconv.formats import hf_folder
from streamconv.formats.views import StoredArray
from streamconv.storage import Folder, locations

_GATHER_ZERO = "run the zero_to_fp32.py that DeepSpeed saved with the checkpoint"
_GATHER_FSDP = "run `accelerate merge-weights` on the sharded checkpoint, or save with FULL_STATE_DICT"

# A pattern for the name of a file or a subfolder, and what that name shows.
_KNOWN_KINDS = {
    hf_folder.SHARD.pattern: (
        "The shards lack their index, such as model.safetensors.index.json. It is saved last, so the save "
        "may not have finished"
    ),
    r"zero_to_fp32\.py|global_step\d+|.*mp_rank_\d+_model_states\.pt": (
        f"That is a DeepSpeed ZeRO save that was not gathered into one model; {_GATHER_ZERO}"
    ),
    r".*\.distcp|pytorch_model_fsdp_\d+|pytorch_model_fsdp.*_rank\d+\.bin": (
        f"That is an FSDP save that was not gathered into one model; {_GATHER_FSDP}"
    ),
    r"_(CHECKPOINT_)?METADATA|manifest\.ocdbt|(params|train_state)_latest": (
        "That is an Orbax checkpoint. Restore it with Orbax, and save the parameters with "
        "flax.serialization.msgpack_serialize"
    ),
    r"step-\d+": "Each of those holds one step's model. Give one of them, or to `verify` add --step all",
    r".*\.gguf": "GGUF is llama.cpp's format. Give the Hugging Face folder that it was made from",
}
_SMALL_FILE = re.compile(r".*\.(json|md|txt|jinja|py)")
_MATRICES = ("embed_tokens.weight", "wte.weight", "_proj.weight", "lm_head.weight")


def no_model_in(folder: Folder) -> InputError:
    is_listed = not locations.is_web(folder.location)
    subfolders = sorted(folder.subfolders(), key=lambda name: (len(name), name)) if is_listed else []
    files = sorted(hf_folder.file_names(folder), key=lambda name: (bool(_SMALL_FILE.fullmatch(name)), name))
    shown = [name for name in (*files, *(f"{name}/" for name in subfolders)) if not name.startswith(".")]
    error = InputError(
        f"{folder.name} holds no model that streamconv can read. It looks for an EasyLM checkpoint such as "
        "streaming_params; for config.json beside model.safetensors, pytorch_model.bin, flax_model.msgpack "
        "or an index of their shards; for PEFT's adapter_config.json beside adapter_model.safetensors; and "
        "for Meta's consolidated.00.pth"
    )
    if is_listed:
        error.add(f"The folder has {some_of(shown, 8) or 'nothing'}")
    for pattern, kind in _KNOWN_KINDS.items():
        if any(re.fullmatch(pattern, name) for name in (*files, *subfolders)):
            error.add(kind)
    return error


def refuse_ungathered(folder: Folder, arrays: Mapping[str, StoredArray]) -> None:
    """A model that is spread over GPUs saves without complaint, with placeholders for its weights."""
    for name, array in arrays.items():
        is_empty = name.endswith(".weight") and 0 in array.shape
        is_flat = name.endswith("flat_param") or (name.endswith(_MATRICES) and len(array.shape) == 1)
        if is_empty or is_flat:
            raise InputError(
                f"{folder.name} holds {name[:200]} with the shape {list(array.shape)}, in place of a whole "
                "weight. That is what a ZeRO-3 or FSDP save looks like when it was not gathered from the "
                f"GPUs. With ZeRO-3, {_GATHER_ZERO}. With FSDP, {_GATHER_FSDP}"
            )
    if not arrays:
        raise InputError(f"the weight files in {folder.name} hold no tensors. Save the model again")
