"""The fsspec file system for a URL. Endpoints and credentials come from each library's usual settings."""

from __future__ import annotations

from typing import Any

from streamconv.storage.locations import scheme_of
from streamconv.storage.remote.failures import explain

SILENCE_SECONDS = 30.0


def web_filesystem() -> Any:
    import aiohttp
    from fsspec.implementations.http import HTTPFileSystem

    # No limit on a whole reply, which may be long on a slow line. A signed URL must not be re-quoted.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    client = {"timeout": timeout, "trust_env": True, "auto_decompress": False, "requote_redirect_url": False}
    return HTTPFileSystem(client_kwargs=client, encoded=True)


def filesystem_for(location: str) -> Any:
    scheme = scheme_of(location)
    try:
        if scheme == "s3":
            from s3fs import S3FileSystem

            return S3FileSystem(use_listings_cache=False)
        if scheme in ("gs", "gcs"):
            # Not the package's default class, which opens gRPC channels to ask for each bucket's type.
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(use_listings_cache=False)
        if scheme == "hf":
            from huggingface_hub import HfFileSystem

            return HfFileSystem()
        return web_filesystem()
    except Exception as error:  # Credentials are read here, and each library has its own errors for them.
        raise explain(error, location) from None
