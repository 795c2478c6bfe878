"""A Hugging Face LLaMA folder, opened so that its weights can be streamed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from streamconv.checking.reference import decode
from streamconv.errors import InputError, NotFoundError
from streamconv.formats import hf_folder
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.formats.matrix import Matrix
from streamconv.formats.safetensors_file import Entry, read_header
from streamconv.llama import tensors
from streamconv.llama.claims import HEAD_KEYS, contradiction, head_settings
from streamconv.llama.resolve import DEFAULTS
from streamconv.llama.settings import check_config_file
from streamconv.llama.tensors import Sizes
from streamconv.storage import Array, File, Folder

BAND_VALUES = 2**20
BAND_ROWS = 512


class StoredModel:
    def __init__(self, folder: Folder, overrides: Mapping[str, Any], stack: ExitStack) -> None:
        self._folder = folder
        self._tensors: dict[str, tuple[File, Entry, Matrix]] = {}
        for file in self._open_shards(stack):
            self._tensors |= {name: (file, *found) for name, found in read_header(file).tensors.items()}
        try:
            stated = check_config_file(self._document(hf_folder.CONFIG), ignore_unknown=True)
        except ValueError as error:
            raise InputError(f"{folder.name}/{hf_folder.CONFIG}: {error}") from None
        if any(key in overrides for key in HEAD_KEYS):  # One of them fixes the other two.
            stated = {key: value for key, value in stated.items() if key not in HEAD_KEYS}
        self.settings: dict[str, Any] = {
            **DEFAULTS,
            "architectures": [tensors.CAUSAL_LM],
            **stated,
            **overrides,
        }
        head = tensors.HEADS[self.settings["architectures"][0]]
        tied = head is tensors.LM_HEAD and self.settings.get("tie_word_embeddings")
        self.head = tensors.EMBEDDING if tied else head
        self.sizes = self._checked_sizes()
        reason = contradiction(self.settings, self.sizes)
        if reason or not head_settings(self.settings, self.sizes):
            raise InputError(
                f"the config does not fit {folder.name}: {reason or 'it has no num_attention_heads'}"
            )
        self.settings |= head_settings(self.settings, self.sizes)

    def _document(self, name: str) -> dict[str, Any]:
        with closing(self._folder.open(name)) as file:
            return parse_object(file.read_whole(MAX_JSON_BYTES, name), file.name)

    def _open_shards(self, stack: ExitStack) -> list[File]:
        """The files that transformers would load."""
        try:
            return [stack.enter_context(closing(self._folder.open(hf_folder.SINGLE_FILE)))]
        except NotFoundError:
            pass
        try:
            weight_map = self._document(hf_folder.INDEX).get("weight_map")
        except NotFoundError:
            raise InputError(
                f"{self._folder.name} holds no safetensors model; convert the checkpoint first"
            ) from None
        names = list(weight_map.values()) if isinstance(weight_map, dict) else [None]
        if not all(isinstance(name, str) and name.isprintable() and "/" not in name for name in names):
            raise InputError(f"{hf_folder.INDEX} does not map tensors to files in its folder")
        return [
            stack.enter_context(closing(self._folder.open(name))) for name in sorted(set(map(str, names)))
        ]

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise InputError(f"{self._folder.name} lacks {name}")
        return self._tensors[name][1].shape

    def _checked_sizes(self) -> Sizes:
        embedding = self._shape(tensors.EMBEDDING.hf_name())
        layers = sum(name.endswith(tensors.QUERY.hf_name()) for name in self._tensors)
        ffn, query, key = (
            self._shape(role.hf_name(0))[0] for role in (tensors.GATE, tensors.QUERY, tensors.KEY)
        )
        sizes = Sizes(embedding[0], embedding[-1], ffn, layers, query, key)
        shapes = {
            role.hf_name(): role.hf_shape(sizes)
            for role in (tensors.EMBEDDING, tensors.FINAL_NORM, self.head)
        }
        shapes |= {
            role.hf_name(n): role.hf_shape(sizes) for n in range(layers) for role in tensors.LAYER_ROLES
        }
        for name, shape in shapes.items():
            if self._shape(name) != shape or query % key:
                raise InputError(f"{self._folder.name}: the shape of {name} does not fit the other weights")
        return sizes

    @property
    def read_memory(self) -> int:
        return max(file.read_memory for file, _, _ in self._tensors.values())

    def rows(self, name: str, rows: range) -> Array:
        file, _, matrix = self._tensors[name]
        return decode(matrix.read(file, rows), matrix.dtype).astype(np.float32, copy=False)

    def bands(self, name: str) -> Iterator[tuple[slice, Array]]:
        matrix = self._tensors[name][2]
        step = max(1, min(BAND_VALUES // matrix.columns, BAND_ROWS))
        for start in range(0, matrix.rows, step):
            end = min(start + step, matrix.rows)
            yield slice(start, end), self.rows(name, range(start, end))
