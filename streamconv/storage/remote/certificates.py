"""Which certificate authorities to trust, beyond or in place of the usual ones.

requests, aiohttp and botocore each read only some of the variables for this. Behind a proxy that inspects
TLS, a token would then arrive and the data would not, or the other way round. So we tell all three.
"""

from __future__ import annotations

import os
import ssl
from functools import cache

from streamconv.basics.errors import StorageError

VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")


def ca_bundle() -> str | None:
    """The file or folder in the first of the variables that is set."""
    for variable in VARIABLES:
        if bundle := os.environ.get(variable):
            try:
                tls_context(bundle)
            except OSError:
                raise StorageError(
                    f"{variable} names {bundle}, from which no certificate can be read"
                ) from None
            return bundle
    return None


@cache
def tls_context(bundle: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(**{"capath" if os.path.isdir(bundle) else "cafile": bundle})
    return context
