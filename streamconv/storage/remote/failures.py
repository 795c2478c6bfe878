"""What a failed request means, whichever library raised it, and one message for each kind."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from streamconv.basics.errors import NotFoundError, StorageError, StreamconvError, safe_text

# Failures to connect or to read, under the names that aiohttp, botocore and google-auth give them.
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
# S3 answers these with 400, although the same request may work next time.
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "Throttling")
_NOT_IMPLEMENTED, _INSUFFICIENT_STORAGE = 501, 507

# Access tokens of the Hub and of Google, AWS key ids, and any value that is labelled as a secret.
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9_.-]{16,}|\bya29\.\S+|\bA[KS]IA[A-Z0-9]{12,}|(?<=Bearer )\S+"
    r"|(?i:[\w-]*(?:signature|sig|token|credential|password|secret))=[^\s&]+"
)
_LONGEST_REASON = 400


class Refusal(Exception):
    """A reply with a status that is no success. `reason` is the service's own, made safe to print."""

    def __init__(
        self, status: int, headers: Mapping[str, str], reason: str, secrets: Iterable[str] = ()
    ) -> None:
        for secret in secrets:
            reason = reason.replace(secret, "[hidden]")
        reason = safe_text(_SECRET.sub("[hidden]", " ".join(reason.split())))
        self.status, self.reason = status, reason[:_LONGEST_REASON] + "..." * (len(reason) > _LONGEST_REASON)
        self.headers = {name.lower(): value for name, value in headers.items()}


class Corrupted(ConnectionError):
    def __init__(self) -> None:
        super().__init__(0, "what arrives has another size or checksum than what was sent")


class Vanished(ConnectionError):
    """A 404 for a file that was there. Caches and load balancers give stray ones."""

    def __init__(self) -> None:
        super().__init__(0, "it was there, but now gets HTTP 404")


def reason_in(headers: Mapping[str, str], body: bytes) -> str:
    """The Hub gives its reason in a header, GCS and Git LFS in JSON, and S3 in XML."""
    if "X-Error-Message" in headers:
        return headers["X-Error-Message"]
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, AttributeError, TypeError):
        document = json.loads(text)
        error = document.get("error", document)
        return error if isinstance(error, str) else str(error["message"])
    return ": ".join(re.findall(r"<(?:Code|Message)>([^<]*)", text))


def status_of(error: BaseException) -> int | None:
    return error.status if isinstance(error, Refusal) else None


def pause_asked_for(error: Exception) -> float:
    """The seconds in a reply's Retry-After, or in the RateLimit header of the Hub."""
    headers = error.headers if isinstance(error, Refusal) else {}
    rate_limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    asked = headers.get("retry-after", "") or (rate_limit[1] if rate_limit else "")
    return float(asked) if asked.isdecimal() else 0.0


def _types_of(error: Exception) -> set[str]:
    return {kind.__name__ for cause in filter(None, (error, error.__cause__)) for kind in type(cause).__mro__}


def is_transient(error: Exception) -> bool:
    if isinstance(error, Refusal):
        server_failed = error.status >= 500 and error.status not in (_NOT_IMPLEMENTED, _INSUFFICIENT_STORAGE)
        return server_failed or error.status in (408, 429) or error.reason.startswith(_TRANSIENT_CODES)
    types = _types_of(error)
    return bool(types & _TRANSIENT_TYPES) and not types & _HOPELESS_TYPES


def explain(error: Exception, name: str) -> StreamconvError:
    if isinstance(error, Refusal):
        return _explain_refusal(error, name)
    types = _types_of(error)
    if types & _EXPIRED_LOGIN_TYPES:
        return StorageError(_expired(name))
    if "NoCredentialsError" in types:
        return StorageError(
            f"no AWS credentials were found for {name}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE. For a public bucket, set FSSPEC_S3='{\"anon\":true}'"
        )
    # Not the libraries' own messages, which may quote a request's URL or headers.
    cause = (isinstance(error, OSError) and error.strerror) or type(error).__name__
    if is_transient(error):
        return StorageError(_gave_up(name, cause), retry=True)
    return StorageError(f"the request for {name} failed ({cause}); check the URL and the endpoint")


def _explain_refusal(refusal: Refusal, name: str) -> StreamconvError:
    """Where the service gives a reason, that takes the place of our guess at the remedy."""
    status = f"HTTP {refusal.status}"
    said = refusal.reason and f'. The service says: "{refusal.reason}"'
    check_login = ". Check the credentials or the token, and that a signed URL has not expired"
    if refusal.status == 404:
        return NotFoundError(f"{name} does not exist ({status}){said}")
    if is_transient(refusal):
        return StorageError(_gave_up(name, status) + said, retry=True)
    if re.search(r"ExpiredToken|(request|token|signature) (has |is )?expired", refusal.reason, re.IGNORECASE):
        return StorageError(_expired(name) + said)
    if refusal.status == 401:
        return StorageError(f"{name} needs valid credentials ({status}){said or check_login}")
    if refusal.status == 403:
        return StorageError(f"access to {name} is forbidden ({status}){said or check_login}")
    return StorageError(
        f"the request for {name} failed ({status}){said or '; check the URL and the endpoint'}"
    )


def _gave_up(name: str, cause: str) -> str:
    return f"{name} keeps failing ({cause}), so streamconv gave up. Run the same command again later"


def _expired(name: str) -> str:
    return (
        f"the credentials or the signature for {name} have expired. Log in or sign the URL again, and then "
        "run the same command"
    )
