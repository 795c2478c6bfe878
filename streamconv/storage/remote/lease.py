"""A lock in a bucket: an object that its holder keeps rewriting.

A killed command cannot release it, so a newcomer watches the object, and takes over if it stays the
same. No clocks are compared.
"""

from __future__ import annotations

import time
import uuid
from contextlib import suppress

from streamconv.basics.errors import NotFoundError
from streamconv.basics.workers import Workers, abandonable, pause, raise_if_stopping
from streamconv.storage.interfaces import lock_is_lost, lock_is_taken
from streamconv.storage.remote.objects import BucketObject
from streamconv.storage.remote.retries import Failure

RENEW_SECONDS = 3.0  # GCS allows one write a second to an object.
STALE_SECONDS = 20.0
LONGEST_RENEWAL_SECONDS = 8.0  # After one that stalls, there is time for another before the lock is stale.
_POLL_SECONDS, _SETTLE_SECONDS, _TIDY_SECONDS = 0.25, 1.0, 1.0
_ALREADY_EXISTS, _NO_CONDITIONAL_WRITES = 412, 501


class Lease:
    def __init__(self, lock: BucketObject, folder_name: str) -> None:
        self._lock, self._folder_name = lock, folder_name
        self._token, self._workers = uuid.uuid4().hex.encode(), Workers()

    def __enter__(self) -> Lease:
        first = current = self._read()
        deadline = time.monotonic() + STALE_SECONDS
        while current is not None:
            if current != first:
                raise lock_is_taken(self._folder_name)
            if time.monotonic() > deadline:
                with suppress(NotFoundError):
                    self._lock.retried(self._lock.delete)
                break
            pause(_POLL_SECONDS)
            current = self._read()
        self._lock.retried(self._create)
        if not self._is_ours():
            raise lock_is_taken(self._folder_name)
        self._workers.pool(1).submit(self._renew_until_stopped)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._workers.__exit__(None, None, None)
        with suppress(Exception):  # A lock that stays will lapse.
            if error:  # Tidying up must not keep the user waiting.
                abandonable(self._release, _TIDY_SECONDS)
            else:
                self._lock.retried(self._release)

    def check(self) -> None:
        if not self._is_ours():
            raise lock_is_lost(self._folder_name)

    def _read(self) -> bytes | None:
        with suppress(NotFoundError):
            return self._lock.retried(self._lock.get)
        return None

    def _is_ours(self) -> bool:
        return (self._read() or b"").startswith(self._token)

    def _create(self) -> None:
        try:
            self._lock.put(self._token, only_if_absent=True)
        except Exception as error:
            status = Failure(error).status
            if status == _NO_CONDITIONAL_WRITES:
                # Of two commands that start together, only the later writer then finds its own token.
                self._lock.put(self._token)
                pause(_SETTLE_SECONDS)
            elif status != _ALREADY_EXISTS:  # It may be ours, from an attempt whose reply was lost.
                raise

    def _renew_until_stopped(self) -> None:
        """Each renewal is one attempt, since a retry could replace a newcomer's lock minutes later."""
        while True:
            pause(RENEW_SECONDS)
            with suppress(Exception):  # If this goes on, the lease lapses, and `check` tells.
                abandonable(self._renew, LONGEST_RENEWAL_SECONDS)

    def _renew(self) -> None:
        if self._lock.get().startswith(self._token):
            raise_if_stopping()
            self._lock.put(self._token + uuid.uuid4().hex.encode())

    def _release(self) -> None:
        if self._lock.get().startswith(self._token):
            self._lock.delete()
