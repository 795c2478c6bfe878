"""Everything that is learned about a source before a byte is written.

Each property is worked out on first use and raises if it cannot be, so `convert` asks for the plan
while `inspect` takes what it can get.
"""

from __future__ import annotations

import hashlib
import io
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from types import TracebackType

from streamconv.commands import diffs
from streamconv.commands.options import CheckedOptions, checked_location
from streamconv.commands.run_folder import find_checkpoint, find_metadata, load_metadata
from streamconv.engine.inputs import Inputs
from streamconv.errors import InputError, SourceChangedError
from streamconv.formats.checkpoint import Catalog, read_catalog
from streamconv.formats.dtypes import DType
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.llama.claims import Claim
from streamconv.llama.metadata import Metadata
from streamconv.llama.resolve import Evidence, Setting, resolve_settings
from streamconv.llama.settings import check_config_file
from streamconv.llama.weights import Weights, match_weights
from streamconv.plan import Plan, make_plan
from streamconv.storage import Array, File, locations, open_file, read_whole
from streamconv.storage.locations import Location
from streamconv.tokenizer import Tokenizer, load_tokenizer
from streamconv.version import build_id


class Survey:
    def __init__(self, source: Location, options: CheckedOptions) -> None:
        self.options = options
        self._source = checked_location(source, "SOURCE")
        self._open_files: list[File] = []

    def __enter__(self) -> Survey:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with ExitStack() as stack:
            for file in self._open_files:
                stack.enter_context(closing(file))
            # A file that is being rewritten looks damaged in all sorts of ways; name the real cause.
            if isinstance(error, InputError) and not isinstance(error, SourceChangedError):
                for file in self._open_files:
                    file.check_unchanged()

    def _open_checkpoint(self, given: str) -> File:
        self._open_files.append(open_file(find_checkpoint(given)))
        return self._open_files[-1]

    @cached_property
    def file(self) -> File:
        return self._open_checkpoint(self._source)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.file, self._open_checkpoint(self.options.base) if self.options.base else None)

    @cached_property
    def catalog(self) -> Catalog:
        return read_catalog(self.file)

    @cached_property
    def metadata(self) -> Metadata | None:
        if self.options.metadata:
            return load_metadata(self.options.metadata)
        return None if self.options.no_metadata else find_metadata(self.file.location)

    @cached_property
    def weights(self) -> Weights:
        return self._match(self.catalog, self.file)

    def _match(self, catalog: Catalog, file: File) -> Weights:
        if catalog.damage:
            raise InputError(catalog.damage)
        return match_weights(catalog.arrays, file.name, self.metadata and self.metadata.stack_axis)

    @cached_property
    def _final_norm(self) -> Array:
        return diffs.read_final_norm(self.file, self.weights)

    @cached_property
    def base_weights(self) -> Weights | None:
        """Also makes sure that there is a base if, and only if, the source is a diff."""
        base, checking = self.inputs.base, not self.options.no_diff_check
        if not base:
            if checking:
                diffs.require_whole_model(self.file, self._final_norm)
            return None
        weights = self._match(read_catalog(base), base)
        diffs.require_same_shapes(self.file, self.weights, base, weights)
        if checking:
            diffs.require_diff(self.file, self._final_norm)
            diffs.require_whole_base(base, diffs.read_final_norm(base, weights))
        return weights

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self.options.tokenizer:
            return None
        vocab, tokenizer = self.weights.sizes.vocab, load_tokenizer(self.options.tokenizer)
        if tokenizer.size > vocab:
            raise InputError(
                f"the tokenizer {tokenizer.name} has {tokenizer.size:,} tokens, more than the {vocab:,} rows "
                "of the embedding. Give the tokenizer that the model was trained with"
            )
        return tokenizer

    @cached_property
    def _evidence(self) -> Evidence:
        user = [Claim("--set", self.options.settings)]
        if self.options.config:
            content = read_whole(self.options.config, MAX_JSON_BYTES, "a config")
            try:
                user.append(Claim("--config", check_config_file(parse_object(content, self.options.config))))
            except ValueError as error:
                raise InputError(f"{self.options.config}: {error}") from None
        tokenizer = Claim("tokenizer", self.tokenizer.token_ids) if self.tokenizer else None
        return Evidence(user, tokenizer, self.metadata, self.options.preset, self.options.rope_layout)

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return resolve_settings(self.weights, self._evidence)

    def settle_open_settings(self, last_resort: Claim) -> None:
        self.settings = resolve_settings(self.weights, replace(self._evidence, last_resort=last_resort))

    @cached_property
    def plan(self) -> Plan:
        return self.plan_for(self.options.dtype)

    def plan_for(self, dtype: DType | None) -> Plan:
        weights, base = self.weights, self.base_weights
        values = {key: setting.value for key, setting in self.settings.items()}
        template = _read_template(self.options.chat_template) if self.options.chat_template else None
        files = self.tokenizer.files(values["max_position_embeddings"], template) if self.tokenizer else {}
        return make_plan(weights, base, values, dtype, files)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two runs only if they would write the same bytes."""
        versions = [
            (locations.canonical(file.location), file.version or uuid.uuid4()) for file in self.inputs.files
        ]
        digest = hashlib.sha256(repr((build_id(), versions, self.options.allow_nonfinite)).encode())
        for part in (self._final_norm.tobytes(), *self.plan.small_files.values()):
            digest.update(part)
        for shard in self.plan.shards:
            digest.update(repr(shard).encode())
        return digest.hexdigest()[:32]


def _read_template(location: str) -> str:
    content = read_whole(location, MAX_JSON_BYTES, "a chat template")
    if not content.strip():
        raise InputError(f"the chat template {location} is empty")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"the chat template {location} is not UTF-8 text; save it as UTF-8") from None
