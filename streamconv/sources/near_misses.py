"""Folders that are nearly a Hugging Face model, and what to tell the person who gave one."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from streamconv.basics.errors import InputError, some_of
from streamconv.formats.views import StoredArray
from streamconv.storage import Folder, locations

_ZERO_REMEDY = "run the zero_to_fp32.py that DeepSpeed saved with the checkpoint"
_FSDP_REMEDY = "run `accelerate merge-weights` on the sharded checkpoint, or save with FULL_STATE_DICT"

# A pattern for the name of a file or a subfolder, and what to say after "FOLDER holds NAME".
_SIGNS = (
    (
        r"adapter_config\.json|adapter_model\.(safetensors|bin)",
        ", so it is a PEFT adapter, with no model of its own. `streamconv convert` merges one into its "
        "--base, given both its adapter_config.json and its weights",
    ),
    (
        r"model\.safetensors\.index\.[\w-]+\.json|pytorch_model\.bin\.index\.[\w-]+\.json",
        ", the index of a variant, which transformers loads only when asked for it. To convert that "
        "variant, copy its index to the same name without the variant, ending in .index.json",
    ),
    (
        r"model\.\w+\.safetensors|pytorch_model\.\w+\.bin",
        ", a variant, which transformers loads only when asked for it. To convert that variant, rename or "
        "link it to the same name without the variant: model.safetensors or pytorch_model.bin",
    ),
    (
        r"zero_to_fp32\.py|global_step\d+|.*mp_rank_\d+_model_states\.pt",
        f", so it is a DeepSpeed ZeRO save that was not gathered into one model. To gather it, "
        f"{_ZERO_REMEDY}",
    ),
    (
        r".*\.distcp|pytorch_model_fsdp_\d+|pytorch_model_fsdp.*_rank\d+\.bin",
        f", so it is an FSDP save that was not gathered into one model. To gather it, {_FSDP_REMEDY}",
    ),
    (
        r"(pytorch_)?model.*\.(safetensors|bin)\.(part|partial|incomplete|crdownload|download|tmp)",
        ", a download that has not finished. Let it finish, or start it again",
    ),
    (
        r".*\.gguf",
        ", which is in llama.cpp's format, and streamconv does not read that. Give the Hugging Face folder "
        "that it was made from",
    ),
    (
        r"consolidated\.(\d\d\.pth|safetensors)",
        ", so it is in Meta's layout, where a Hugging Face folder is needed. "
        "Run `streamconv convert` on it first",
    ),
    (
        r"(?!optimizer).*\.safetensors|pytorch_model.+\.bin",
        ", but transformers looks for the weights only in model.safetensors, in pytorch_model.bin, or in the "
        "shards that their index lists. If that file holds the whole model, rename or link it",
    ),
    (
        r"flax_model.*\.msgpack",
        ", but a Flax folder also needs its config.json, and for shards flax_model.msgpack.index.json",
    ),
    (
        r".*\.(h5|keras|onnx|ckpt|nemo|tflite)|.*(model|weights|checkpoint|ckpt).*\.(npz|pt|pth|bin|ot)",
        ", whose weights streamconv cannot read. It reads Hugging Face's safetensors, PyTorch and Flax files "
        "under their usual names, Meta's consolidated files, and EasyLM's checkpoints",
    ),
)

_MATRICES = ("embed_tokens.weight", "wte.weight", "_proj.weight", "lm_head.weight")


def near_miss(folder: Folder, names: Collection[str]) -> str | None:
    """What a folder without a model holds and what to do about it, to follow the folder's name."""
    subfolders = [] if locations.is_web(folder.location) else sorted(folder.subfolders())
    for pattern, explanation in _SIGNS:
        for name in (*sorted(names), *subfolders):
            if re.fullmatch(pattern, name):
                return f"holds {name}{explanation}"
    if snapshots := _snapshots(folder, subfolders):
        choices = some_of([locations.child(folder.name, path) for path in snapshots])
        return f"is an outer folder of the Hugging Face cache, and the models lie deeper. Give {choices}"
    return None


def _snapshots(folder: Folder, subfolders: Collection[str]) -> list[str]:
    """The cache keeps each download in hub/models--OWNER--NAME/snapshots/COMMIT."""
    if locations.base_name(folder.location) == "snapshots":
        return list(subfolders) if "models--" in folder.location else []
    places = [f"{name}/snapshots" for name in subfolders if name.startswith("models--")]
    is_repository = "models--" in folder.location or "blobs" in subfolders or "refs" in subfolders
    if is_repository and "snapshots" in subfolders:
        places.append("snapshots")
    return [f"{place}/{name}" for place in places for name in sorted(folder.subfolders(place))]


def refuse_ungathered(folder: Folder, arrays: Mapping[str, StoredArray]) -> None:
    """A model that is spread over GPUs saves without complaint, with placeholders for its weights."""
    for name, array in arrays.items():
        is_empty = name.endswith(".weight") and 0 in array.shape
        is_flat = name.endswith("flat_param") or (name.endswith(_MATRICES) and len(array.shape) == 1)
        if is_empty or is_flat:
            raise InputError(
                f"{folder.name} holds {name[:200]} with the shape {list(array.shape)}, in place of a whole "
                "weight. That is what a ZeRO-3 or FSDP save looks like when it was not gathered from the "
                f"GPUs. With ZeRO-3, {_ZERO_REMEDY}. With FSDP, {_FSDP_REMEDY}"
            )
    if not arrays:
        raise InputError(f"the weight files in {folder.name} hold no tensors. Save the model again")
