"""What a failed request leads to, whichever client made it: another attempt, or one message.

The clients retry too, but give up too soon for a job of hours.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

from streamconv.basics import progress
from streamconv.basics.errors import NotFoundError, StorageError, StreamconvError
from streamconv.basics.workers import abandonable, pause

T = TypeVar("T")

FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_LONGEST_ASKED_PAUSE = 600.0  # The Hub counts requests in windows of five minutes.
# We give up after this many failures in a row, or once they have lasted this long.
MOST_ATTEMPTS, PATIENCE_SECONDS = 11, 180.0

_LOG_IN = "the credentials or the signature for {name} have expired. Log in or sign the URL again"
_GAVE_UP = "{name} keeps failing ({cause}), so streamconv gave up. Run the same command again later"
_UNTRUSTED = (
    "a certificate on the way to {name} is not trusted. If your network has its own certificate authority, "
    "name a bundle that includes it in REQUESTS_CA_BUNDLE, and for the Hub in SSL_CERT_FILE too"
)
_PROXY = "the proxy on the way to {name} needs a valid login (HTTP 407). Put it into the URL in HTTPS_PROXY"

# The first pattern that is found in a failure's description gives its message. Only `_GAVE_UP` is retried.
_MESSAGES = {
    r"CERTIFICATE_VERIFY_FAILED": _UNTRUSTED,
    r"^HTTP 407|ProxyError.*\b407\b": _PROXY,
    r"RefreshError.*(invalid_grant|\w+_client|Reauthentication|necessary fields)": _LOG_IN,
    r"SSOToken|TokenRetrievalError": _LOG_IN,
    r"^HTTP 4.*(?i:ExpiredToken|(request|token|signature) (has |is )?expired)": _LOG_IN,
    # S3 and GCS answer with a 400, a 404 or even a 200 in some cases in which another attempt may work.
    r"^HTTP \d+ (RequestTimeout|IncompleteBody|Throttling|BadDigest|NoSuchUpload|InternalError)": _GAVE_UP,
    r"^HTTP 400 .*match calculated|^HTTP (408|409|410|429|5(?!01|07))": _GAVE_UP,
    r"^HTTP 401": "{name} needs valid credentials ({cause})",
    r"^HTTP 403": "access to {name} is forbidden ({cause})",
    r"^HTTP 404": "{name} does not exist ({cause})",
    r"^HTTP|TooManyRedirects": "the request for {name} failed ({cause})",
    r"Connection\w*Error|Timeout|TransportError|ProtocolError|SSLError|HTTPClientError": _GAVE_UP,
    r"RetryError|RefreshError|CredentialRetrievalError|DataCorruption|IncompleteRead": _GAVE_UP,
    r"client has been closed": _GAVE_UP,  # huggingface_hub does that when another thread cannot connect.
    r"": "the request for {name} failed ({cause})",
}
# Access tokens of the Hub and of Google, AWS key ids, queries, and any value that is labelled as a secret.
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9_.-]{16,}|\bya29\.\S+|\bA[KS]IA[A-Z0-9]{12,}|(?<=Bearer )\S+|\?\S+=\S+"
    r"|(?i:[\w-]*(?:signature|sig|token|credential|password|secret))=[^\s&]+"
)
_LONGEST_REASON = 400
_PAUSE = re.compile(r"^\d+$|(?<=r=0;t=)\d+")


def call(name: str, attempt: Callable[[], T], is_anonymous: bool = False) -> T:
    """Ctrl-C does not wait for `attempt`, and a client's error comes out as one of ours."""
    failures, deadline = 0, 0.0
    while True:
        try:
            return abandonable(attempt)
        except (StreamconvError, CancelledError, MemoryError):
            raise
        except Exception as error:
            failure = Failure(error)
        failures, deadline = failures + 1, deadline or time.monotonic() + PATIENCE_SECONDS
        if not failure.may_pass or failures >= MOST_ATTEMPTS or time.monotonic() >= deadline:
            raise failure.explained(name, is_anonymous)
        progress.watcher.retrying(name, failure.cause)
        asked = min(failure.pause_asked_for, _LONGEST_ASKED_PAUSE)
        pause(max(min(FIRST_PAUSE * 2 ** (failures - 1), _LONGEST_PAUSE), asked))
        deadline += asked


class Failure:
    def __init__(self, error: BaseException) -> None:
        self.status, self._reason, self.pause_asked_for = 0, "", 0.0
        causes = [error]  # Each library wraps the error of the one below it.
        while (inner := _cause_of(causes[-1])) and inner not in causes:
            causes.append(inner)
        for cause in causes:
            if not self.status:
                self._read_reply(getattr(cause, "response", None))
        if "Anonymous credentials cannot be refreshed" in str(error):  # Google's client, after a 401.
            self.status = 401
        self.cause = f"HTTP {self.status}" if self.status else type(error).__name__
        kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
        described = f"{self.cause} {self._reason}" if self.status else f"{kinds} {list(map(str, causes))}"
        self._message = next(text for pattern, text in _MESSAGES.items() if re.search(pattern, described))
        self.may_pass = self._message == _GAVE_UP
        if not self.status and (not self.may_pass or type(error) in (ConnectionError, TimeoutError)):
            self.cause = _printable(str(error)) or self.cause  # Our own words, or a setting that is wrong.

    def _read_reply(self, reply: Any) -> None:
        if isinstance(reply, dict) and "Error" in reply:  # From boto3, which makes up a code for a HEAD.
            self.status, said = reply["ResponseMetadata"]["HTTPStatusCode"], reply["Error"]
            if said.get("Code") and not said["Code"].isdecimal():
                self._reason = f"{said['Code']}: {said.get('Message')}"
        elif getattr(reply, "status_code", 0) >= 400:
            self.status, headers = reply.status_code, reply.headers
            asked = _PAUSE.search(headers.get("Retry-After", headers.get("RateLimit", "")))
            self.pause_asked_for = float(asked[0]) if asked else 0.0
            # The Hub gives its reason in a header, GCS in JSON, and a bucket behind a signed URL in XML.
            in_xml = ": ".join(re.findall(r"<(?:Code|Message)>([^<]*)", reply.text))
            self._reason = headers.get("X-Error-Message", in_xml)
            with suppress(ValueError, LookupError, TypeError):
                self._reason = str(reply.json()["error"]["message"])
            if token := reply.request.headers.get("Authorization", "").rpartition(" ")[2]:
                self._reason = self._reason.replace(token, "[hidden]")

    def explained(self, name: str, is_anonymous: bool = False) -> StorageError:
        kind = NotFoundError if self.status == 404 and not self.may_pass else StorageError
        error = kind(self._message.format(name=name, cause=self.cause), retry=self.may_pass)
        if is_anonymous and self.status in (401, 403):
            error.add("No credentials were found, so the request was made anonymously")
        if self._reason:
            error.add(f'The service says: "{_printable(self._reason)}"')
        return error


def _cause_of(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _printable(text: str) -> str:
    return _SECRET.sub("[hidden]", " ".join(text.split()))[:_LONGEST_REASON]
