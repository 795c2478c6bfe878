"""Whole or absent: shards wait in a hidden subfolder of OUTPUT and are published together.

    OUTPUT/.streamconv-partial/lock
    OUTPUT/.streamconv-partial/FINGERPRINT/NAME.ready   a whole, durable file
    OUTPUT/.streamconv-partial/FINGERPRINT/cleared      OUTPUT's old weights are gone

These names are the whole journal. The fingerprint covers the source, the plan and the code, so a
run sees only work that it would have done in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress

from streamconv.errors import InputError, NotFoundError, StorageError, some_of
from streamconv.formats.hf_folder import ENTRY_POINTS, INDEX, is_weight_file
from streamconv.plan import Plan, Shard
from streamconv.storage import Folder, locations
from streamconv.tokenizer import TOKENIZER_FILES

STAGING = ".streamconv-partial"
_CLEARED = "cleared"


def _staged_name(name: str) -> str:
    """Some servers load every *.safetensors that they can find."""
    return f"{name}.ready"


@contextmanager
def open_staging(
    folder: Folder, plan: Plan, fingerprint: str, overwrite: bool, inputs: Collection[str]
) -> Iterator[Staging]:
    with folder.lock(STAGING) as check_lock:
        staging = Staging(folder, plan, fingerprint, overwrite, inputs, check_lock)
        try:
            staging.prepare()
            try:
                yield staging
            except InputError:
                # The same command would fail again, so its shards would only take up space.
                if not staging.is_cleared:
                    staging.discard()
                raise
        finally:
            with suppress(OSError, StorageError):
                if not folder.is_remote and not folder.files(staging.path):
                    staging.discard()


class Staging:
    def __init__(
        self,
        folder: Folder,
        plan: Plan,
        fingerprint: str,
        overwrite: bool,
        inputs: Collection[str],
        check_lock: Callable[[], None],
    ) -> None:
        self.path = f"{STAGING}/{fingerprint}"
        self.is_cleared = _CLEARED in folder.files(self.path)
        self._folder = folder
        self._plan = plan
        self._overwrite = overwrite
        self._inputs = {locations.canonical(location) for location in inputs}
        self._check_lock = check_lock
        self._names = [*(shard.name for shard in plan.shards), *plan.small_files]

    def path_of(self, name: str) -> str:
        return f"{self.path}/{_staged_name(name)}"

    def prepare(self) -> None:
        """Refuse what publishing would refuse, then remove whatever this run cannot use."""
        self._files_to_remove()
        for name in self._folder.subfolders(STAGING):
            if f"{STAGING}/{name}" != self.path:
                self._folder.remove_subfolder(f"{STAGING}/{name}")
        self._folder.make_subfolder(self.path)
        usable = {_staged_name(shard.name): shard.size for shard in self._plan.shards} | {_CLEARED: 0}
        for name, size in self._folder.files(self.path).items():
            if usable.get(name) != size:
                self._folder.remove(f"{self.path}/{name}")

    def unfinished(self) -> list[Shard]:
        staged = self._folder.files(self.path)
        published = self._folder.files() if self.is_cleared else {}
        return [
            shard
            for shard in self._plan.shards
            if shard.size not in (staged.get(_staged_name(shard.name)), published.get(shard.name))
        ]

    def publish(self) -> None:
        """No old weight meets the new config, and no new weight meets the old one. The index is last."""
        folder = self._folder
        missing = self.unfinished()
        if missing:
            raise StorageError(f"{missing[0].name} has vanished from {folder.name}/{STAGING}; run this again")
        for name, content in self._plan.small_files.items():
            folder.write(self.path_of(name), content)
        self._check_lock()
        doomed = self._files_to_remove()
        # Least preferred first: removing the one that loaders pick would expose another model behind it.
        for name in reversed(ENTRY_POINTS):
            if name in doomed:
                folder.remove(name)
                folder.sync()
        for name in doomed.difference(ENTRY_POINTS):
            folder.remove(name)
        folder.sync()
        folder.write(f"{self.path}/{_CLEARED}", b"")
        self.is_cleared = True

        staged = folder.files(self.path)
        small = [name for name in self._plan.small_files if name != INDEX]
        shards = [shard.name for shard in self._plan.shards if _staged_name(shard.name) in staged]
        for names in (small, shards, [INDEX]):
            for name in names:
                self._check_lock()
                folder.move(self.path_of(name), name)
            folder.sync()
        self.discard()

    def discard(self) -> None:
        with suppress(OSError, StorageError):  # Tidying up must not hide how the run ended.
            self._check_lock()
            self._folder.remove_subfolder(self.path)

    def _files_to_remove(self) -> set[str]:
        """The old model's files that ours would not simply replace. Refuses to lose any unasked."""
        folder, small_files = self._folder, self._plan.small_files
        present = folder.files()
        ours = self._names if self.is_cleared else []
        weights = {name for name in present if is_weight_file(name) and name not in ours}
        stale = set(weights)
        if not TOKENIZER_FILES.isdisjoint(small_files):
            stale |= TOKENIZER_FILES.intersection(present).difference(small_files)
        replaced = {name for name in small_files if name in present and not self._already_has(name)}

        for name in folder.subfolders():
            if name in self._names:
                raise InputError(f"{folder.name} has a folder named {name}, where the model needs a file")
        lost = sorted(stale | replaced)
        for name in lost:
            if locations.canonical(locations.child(folder.location, name)) in self._inputs:
                raise InputError(
                    f"writing to {folder.name} would destroy the input {name}; choose another OUTPUT"
                )
        if lost and not self._overwrite:
            raise InputError(
                f"{folder.name} already holds {'a model' if weights else 'other files of a model'} "
                f"({some_of(lost, 3)}); pass --overwrite to replace {'it' if weights else 'them'}"
            )
        return stale

    def _already_has(self, name: str) -> bool:
        content = self._plan.small_files[name]
        with suppress(NotFoundError), closing(self._folder.open(name)) as file:
            return file.size == len(content) and file.read(0, file.size) == content
        return False  # A dangling link.
