"""What a failed request means, whichever library raised it, and one message for each kind."""

from __future__ import annotations

import re
from collections.abc import Mapping

from streamconv.errors import NotFoundError, StorageError, StreamconvError

_CREDENTIALS = "Check the credentials or the token, and that a signed URL has not expired"
# Failures to connect or to read, under the names that aiohttp, botocore, httpx and requests give them.
_TRANSIENT_TYPES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ClientResponseError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "TimeoutError",
    "TransportError",
}
_HOPELESS_TYPES = {"ClientSSLError", "SSLError", "TooManyRedirects"}
# Raised by botocore and google-auth when a login can no longer be renewed.
_EXPIRED_LOGIN_TYPES = {
    "RefreshError",
    "SSOTokenLoadError",
    "TokenRetrievalError",
    "UnauthorizedSSOTokenError",
}
_NOT_IMPLEMENTED = 501


class BadStatus(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(body)
        self.code, self.headers = status, headers


class Corrupted(ConnectionError):
    def __init__(self) -> None:
        super().__init__(0, "what arrives has another size or checksum than what was sent")


class Vanished(ConnectionError):
    """A 404 for a file that was there. Caches and load balancers give stray ones."""

    def __init__(self) -> None:
        super().__init__(0, "it was there, but now gets HTTP 404")


def pause_asked_for(error: Exception) -> float:
    """The seconds in a reply's Retry-After, or in the RateLimit header of the Hub."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    rate_limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    asked = headers.get("Retry-After", "") or (rate_limit[1] if rate_limit else "")
    return float(asked) if asked.isdecimal() else 0.0


def _types_of(error: Exception) -> set[str]:
    return {kind.__name__ for cause in filter(None, (error, error.__cause__)) for kind in type(cause).__mro__}


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error. Each library keeps it somewhere else."""
    for cause in filter(None, (error, error.__cause__)):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        elif type(cause).__name__ in ("BadStatus", "HttpError"):
            status = getattr(cause, "code", None)
        else:
            status = getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 300:
            return status
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return 403
    return (
        404 if isinstance(error, FileNotFoundError) else 412 if isinstance(error, FileExistsError) else None
    )


def is_transient(error: Exception) -> bool:
    status, types = status_of(error), _types_of(error)
    if status is not None:
        return status in (408, 429) or (status >= 500 and status != _NOT_IMPLEMENTED)
    return bool(types & _TRANSIENT_TYPES) and not types & _HOPELESS_TYPES


def explain(error: Exception, name: str) -> StreamconvError:
    status = status_of(error)
    if status == 404:
        return NotFoundError(f"{name} does not exist (HTTP 404)")
    says_expired = status in (None, 400, 401, 403) and "expired" in f"{error} {error.__cause__}".lower()
    if _types_of(error) & _EXPIRED_LOGIN_TYPES or (says_expired and not _types_of(error) & _HOPELESS_TYPES):
        return StorageError(
            f"the credentials or the signature for {name} have expired. Log in or sign the URL again, and "
            "then run the same command"
        )
    if status == 401:
        return StorageError(f"{name} needs valid credentials (HTTP 401). {_CREDENTIALS}")
    if status == 403:
        return StorageError(f"access to {name} is forbidden (HTTP 403). {_CREDENTIALS}")
    if type(error).__name__ == "NoCredentialsError":
        return StorageError(
            f"{name}: no AWS credentials found. For a public bucket, set FSSPEC_S3='{{\"anon\":true}}'"
        )
    # The libraries' own words may quote a request's URL or headers.
    reason = f"HTTP {status}" if status else type(error).__name__
    if isinstance(error, OSError) and error.strerror and not status:
        reason = error.strerror
    if is_transient(error):
        return StorageError(
            f"{name} keeps failing ({reason}), so streamconv gave up. Run it again to go on", retry=True
        )
    return StorageError(f"the request for {name} failed ({reason}); check the URL and the endpoint")
