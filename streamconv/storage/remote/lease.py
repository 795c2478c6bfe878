"""A lock in a bucket: an object that its holder keeps rewriting.

A killed command cannot release it, so a newcomer watches the object, and takes over if it stays the
same. No clocks are compared.
"""

from __future__ import annotations

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from streamconv.basics.errors import NotFoundError, StorageError
from streamconv.basics.workers import Workers, raise_if_stopping
from streamconv.storage.remote.failures import status_of
from streamconv.storage.remote.objects import BucketObject
from streamconv.storage.remote.retries import call, side_by_side, try_briefly

RENEW_SECONDS = 3.0  # GCS allows one write a second to an object.
STALE_SECONDS = 20.0
LONGEST_RENEWAL_SECONDS = 8.0  # After one that stalls, there is time for another before the lock is stale.
SETTLE_SECONDS = 1.0
_POLL_SECONDS = 0.25
_ALREADY_EXISTS = (409, 412)
_NO_CONDITIONAL_WRITES = 501


class _Lease:
    def __init__(self, lock: BucketObject, folder_name: str) -> None:
        self._lock, self._folder_name = lock, folder_name
        self._token = uuid.uuid4().hex.encode()

    def _read(self) -> bytes | None:
        try:
            return call(self._lock.location, self._lock.get)
        except NotFoundError:
            return None

    def _is_ours(self) -> bool:
        return (self._read() or b"").startswith(self._token)

    async def _create(self) -> bool:
        """Whether the service says that we made it. If not, an attempt whose reply was lost may have."""
        try:
            await self._lock.put(self._token, only_if_absent=True)
            return True
        except Exception as error:
            if status_of(error) == _NO_CONDITIONAL_WRITES:
                # Of two commands that start together, only the later writer then finds its own token.
                await self._lock.put(self._token)
                await asyncio.sleep(SETTLE_SECONDS)
            elif status_of(error) not in _ALREADY_EXISTS:
                raise
        return False

    def acquire(self) -> None:
        busy = StorageError(
            f"another streamconv command is writing to {self._folder_name}; wait for it or stop it",
            retry=True,
        )
        first = current = self._read()
        deadline = time.monotonic() + STALE_SECONDS
        while current is not None:
            if current != first:
                raise busy
            if time.monotonic() > deadline:
                self._lock.remove()
                break
            time.sleep(_POLL_SECONDS)
            current = self._read()
        if not (call(self._folder_name, self._create) or self._is_ours()):
            raise busy

    def check(self) -> None:
        if not self._is_ours():
            raise StorageError(
                f"the lock on {self._folder_name} was removed, or taken by another streamconv command. "
                "Run this command again once no other is writing there",
                retry=True,
            )

    def renew_until_stopped(self) -> None:
        for beat in itertools.count():
            deadline = time.monotonic() + RENEW_SECONDS
            while time.monotonic() < deadline:
                raise_if_stopping()
                time.sleep(0.05)
            side_by_side([self._renew(beat)])

    async def _renew(self, beat: int) -> None:
        """One attempt. A write that was retried by itself could replace a newcomer's lock minutes later."""

        async def attempt() -> None:
            if (await self._lock.get()).startswith(self._token):
                await self._lock.put(b"%s %d" % (self._token, beat))

        with suppress(Exception):  # If this goes on, the lease lapses, and `check` tells.
            await asyncio.wait_for(attempt(), LONGEST_RENEWAL_SECONDS)

    async def release(self) -> None:
        if (await self._lock.get()).startswith(self._token):
            await self._lock.delete()


@contextmanager
def hold_lease(lock: BucketObject, folder_name: str) -> Iterator[Callable[[], None]]:
    lease = _Lease(lock, folder_name)
    lease.acquire()
    try:
        with Workers() as workers:
            workers.pool(1).submit(lease.renew_until_stopped)
            yield lease.check
    except BaseException:
        try_briefly(lease.release())
        raise
    with suppress(StorageError):
        call(lock.location, lease.release)
