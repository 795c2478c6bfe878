"""What a failed request means, whichever library raised it, and one message for each kind.

We retry what gcsfs and google-cloud-storage retry, each in its retry.py: any failure to connect, send or
read, TLS included; a failure to renew the token; and 408, 429 and 5xx. We leave out what cannot pass by
itself, so that it is named at once: a certificate that is not trusted, a proxy's 407, a revoked login,
and 501 and 507.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from streamconv.basics.errors import NotFoundError, StorageError, StreamconvError, safe_text

# Failures to connect or to read, under the names that ssl, aiohttp, botocore and google-auth give them.
_TRANSIENT_TYPES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ClientResponseError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "SSLError",
    "TimeoutError",
    "TransportError",
}
# google-auth raises these whenever it gets no token. Only their text tells a dead login from an outage.
_NO_TOKEN_TYPES = {"OAuthError", "RefreshError"}
_DEAD_LOGIN = re.compile(r"invalid_grant|\w+_client|Reauthentication|necessary fields")
_DEAD_AWS_LOGIN_TYPES = {"SSOTokenLoadError", "TokenRetrievalError", "UnauthorizedSSOTokenError"}
_PROXY_LOGIN_NEEDED = 407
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
        server_failed = status >= 500 and status not in (_NOT_IMPLEMENTED, _INSUFFICIENT_STORAGE)
        # Whether to try again. Whoever made the request may know of further cases.
        self.may_pass = server_failed or status in (408, 429) or reason.startswith(_TRANSIENT_CODES)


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


def _causes(error: BaseException | None) -> list[BaseException]:
    """The error, and those that a traceback would show with it. Each library wraps the one below it."""
    causes = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return causes


def _types_of(error: Exception) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _needs_the_user(error: Exception, name: str) -> str | None:
    """The message for a failure that looks like a passing one, but lasts until the user does something."""
    for cause in _causes(error):
        if problem := getattr(cause, "verify_message", None):  # Only ssl's certificate errors have one.
            return (
                f"a certificate on the way to {name} is not trusted ({problem}). If your network "
                "has a certificate authority of its own, set REQUESTS_CA_BUNDLE to a bundle that includes it"
            )
        # aiohttp gives the proxy's status as a number, and requests only in words.
        if getattr(cause, "status", 0) == _PROXY_LOGIN_NEEDED or "Tunnel connection failed: 407" in str(
            cause
        ):
            return (
                f"the proxy on the way to {name} needs a valid login (HTTP 407). Put the user name and the "
                "password into the URL in HTTPS_PROXY and HTTP_PROXY"
            )
    types = _types_of(error)
    if types & _DEAD_AWS_LOGIN_TYPES or (types & _NO_TOKEN_TYPES and _DEAD_LOGIN.search(str(error))):
        return _expired(name)
    if "NoCredentialsError" in types:
        return (
            f"no AWS credentials were found for {name}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE. For a public bucket, set FSSPEC_S3='{\"anon\":true}'"
        )
    return None


def is_transient(error: Exception) -> bool:
    if isinstance(error, Refusal):
        return error.may_pass
    types = _types_of(error)
    is_hopeless = "TooManyRedirects" in types or _needs_the_user(error, "")
    return bool(types & (_TRANSIENT_TYPES | _NO_TOKEN_TYPES)) and not is_hopeless


def in_brief(error: Exception) -> str:
    """Not the libraries' own messages, which may quote a request's URL or headers."""
    if isinstance(error, Refusal):
        return f"HTTP {error.status}"
    if "GoogleAuthError" in _types_of(error):
        return "Google's token service gives no token"
    return (isinstance(error, OSError) and error.strerror) or type(error).__name__


def explain(error: Exception, name: str) -> StreamconvError:
    if message := _needs_the_user(error, name):
        return StorageError(message)
    if isinstance(error, Refusal):
        return _explain_refusal(error, name)
    if is_transient(error):
        return StorageError(_gave_up(name, in_brief(error)), retry=True)
    return StorageError(f"the request for {name} failed ({in_brief(error)}); check the URL and the endpoint")


def _explain_refusal(refusal: Refusal, name: str) -> StreamconvError:
    """Where the service gives a reason, that takes the place of our guess at the remedy."""
    status = in_brief(refusal)
    said = refusal.reason and f'. The service says: "{refusal.reason}"'
    check_login = ". Check the credentials or the token, and that a signed URL has not expired"
    if refusal.status == 404:
        return NotFoundError(f"{name} does not exist ({status}){said}")
    if refusal.may_pass and refusal.status != 401:  # A 401 that lasts needs another login.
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
