"""The token for Google Cloud Storage, which lasts an hour. gcsfs finds the credentials.

We renew the token ourselves, since gcsfs cannot be given a CA bundle for that, and reports an outage of the
token service as a wrong login.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from google.auth.transport.requests import Request

from streamconv.storage.remote.certificates import ca_bundle
from streamconv.storage.remote.failures import Refusal

_LONG_AGO = datetime(2000, 1, 1)
_renewing = threading.Lock()


def _renew(credentials: Any) -> None:
    with _renewing:
        if not credentials.valid:  # Another request may just have renewed it.
            transport = Request()
            transport.session.verify = ca_bundle() or True
            credentials.refresh(transport)


class Login:
    def __init__(self, credentials: Any) -> None:
        """`credentials` are google-auth's, or None for a public bucket."""
        self._credentials = credentials

    async def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if self._credentials:
            if not self._credentials.valid:  # That is so from a few minutes before the token expires.
                await asyncio.to_thread(_renew, self._credentials)
            self._credentials.apply(headers)
        return headers

    @contextmanager
    def retried_if_rejected(self) -> Iterator[None]:
        """The service now and then answers a good token with 401. The next attempt gets a new one."""
        try:
            yield
        except Refusal as refusal:
            if refusal.status == 401 and self._credentials:
                refusal.may_pass = True
                if getattr(self._credentials, "refresh_token", True):  # A bare token cannot be renewed.
                    self._credentials.expiry = _LONG_AGO
            raise
