"""The hidden folder in which shards wait.

    ROOT/lock
    ROOT/FINGERPRINT/NAME.STAMP.ready      a whole, durable shard

These names are the whole journal. The fingerprint covers the plan and the code, so a run sees only
work that it would have done in the same way. The stamp is that of the source's version: under another
stamp a shard may still be right, and is compared with the source before it is kept.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from streamconv.errors import StorageError
from streamconv.output.destination import Output
from streamconv.storage import WritableFolder, temporary

STAGING = ".streamconv-partial"

_FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_SHARD = re.compile(r"(model-[\d]+-of-\d+\.safetensors|part-\d+)(?:\.([0-9a-f]{16}))?\.ready")
# Whatever else is there, somebody else put there.
_OURS = re.compile(rf".+\.ready(\.[0-9a-f]{{16,32}})?|cleared|{temporary.PREFIX}.*")


class Journal:
    def __init__(self, folder: WritableFolder, root: str, output: Output) -> None:
        self._folder, self._root, self._output = folder, root, output
        self.path, self.stamp = f"{root}/{output.fingerprint()}", output.stamp()
        self.check_lock: Callable[[], None] = lambda: None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._folder.lock(self._root) as self.check_lock:
            try:
                for run in self._runs():
                    self._output.refuse_to_lose_inputs(
                        self._folder, [f"{run}/{name}" for name in self.files(run)]
                    )
                self._folder.make_subfolder(self.path)
                yield
            finally:
                self._folder.remove_if_empty(self.path)

    def path_of(self, name: str) -> str:
        """Not *.safetensors: some servers load every such file that they can find."""
        return f"{self.path}/{name}.ready"

    def _runs(self) -> list[str]:
        return [
            f"{self._root}/{name}"
            for name in self._folder.subfolders(self._root)
            if _FINGERPRINT.fullmatch(name)
        ]

    def files(self, run: str | None = None) -> dict[str, int]:
        return {
            name: size for name, size in self._folder.files(run or self.path).items() if _OURS.fullmatch(name)
        }

    def shards(self) -> dict[str, tuple[str, int, bool]]:
        """By name: its path, its size, and whether it has the present stamp."""
        found = [(match, size) for name, size in self.files().items() if (match := _SHARD.fullmatch(name))]
        found.sort(key=lambda pair: pair[0][2] == self.stamp)
        return {match[1]: (f"{self.path}/{match[0]}", size, match[2] == self.stamp) for match, size in found}

    def bytes_to_free(self, keeping: Collection[str]) -> int:
        return sum(
            size
            for run in self._runs()
            for name, size in self.files(run).items()
            if f"{run}/{name}" not in keeping
        )

    def clear(self, keeping: Collection[str]) -> int:
        """Remove all our files but those at these paths. Returns how many shards of other runs went."""
        discarded = 0
        for run in self._runs():
            for name in self.files(run):
                if f"{run}/{name}" not in keeping:
                    self._folder.remove(f"{run}/{name}")
                    discarded += run != self.path and bool(_SHARD.fullmatch(name))
            if run != self.path:
                self._folder.remove_if_empty(run)
        return discarded

    def tidy(self) -> None:
        with suppress(OSError, StorageError):  # Tidying up must not hide how the run ended.
            self.check_lock()
            self.clear(())
