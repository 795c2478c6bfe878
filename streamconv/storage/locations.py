"""Paths and URLs, as strings."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from urllib.parse import quote, unquote

from streamconv.basics.errors import UsageError

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# What follows the colon is no port, so it is a password, which may hold the characters that end a host.
_PASSWORD = re.compile(r"(?<=://)([^/?#@:\[]*:)(?!\d*(?:[/?#]|$))(.*?)(?=@[^@/]+(?:/(?!@)|$))")
_HUB_PAGE = re.compile(
    r"https?://(?i:(?:www\.)?(?:huggingface|hf)\.co)/((?:datasets/|spaces/)?[\w.-]+/[\w.-]+)"
    r"(?:/(?:tree|blob)/([^/?#]+)(/[^?#]*)?)?/?(?:[?#].*)?"
)


def scheme_of(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[1].lower() if match else None


def normalize(location: Location) -> str:
    """Lower the scheme, spell gcs:// as gs://, and expand the `~` that a shell leaves after `=` or `::`."""
    text = os.fspath(location)
    scheme = scheme_of(text)
    if scheme == "file":
        return unquote(text[len("file://") :])
    if is_web(text):  # Escapes that are already there stay, since a signature covers them.
        text = _PASSWORD.sub(lambda found: found[1] + quote(found[2], "%", errors="replace"), text, count=1)
        text = quote(text.strip(), safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape")
    if scheme is None:
        return os.path.expanduser(text)
    # One place must have one name, or an OUTPUT that is the source would go unnoticed.
    return ("gs" if scheme == "gcs" else scheme) + text[len(scheme) :]


def is_web(location: str) -> bool:
    return scheme_of(location) in ("http", "https")


def _split_query(location: str) -> tuple[str, str]:
    path, mark, query = location.partition("?") if is_web(location) else (location, "", "")
    return path, mark + query


def base_name(location: str) -> str:
    name = os.path.basename(_split_query(location)[0].rstrip("/"))
    return unquote(name) if is_web(location) else name


def parent(location: str) -> str:
    path, query = _split_query(location)
    return (os.path.dirname(path) or ".") + query


def child(location: str, name: str) -> str:
    """A web address keeps its query, which may be a signature for the whole folder."""
    path, query = _split_query(location)
    return os.path.join(path, quote(name) if is_web(location) else name) + query


def canonical(location: str) -> str:
    """The same for every spelling of a path and every signature of a URL."""
    return _split_query(location)[0].rstrip("/") if scheme_of(location) else os.path.realpath(location)


def is_same_file(first: str, second: str) -> bool:
    """Sees through symlinks and a file system that ignores letter case. Hard links outlive each other."""
    with suppress(OSError):
        one, other = os.path.realpath(first), os.path.realpath(second)
        return os.path.samefile(one, other) and (
            os.path.isdir(one) or os.stat(one).st_nlink == 1 or one.lower() == other.lower()
        )
    return canonical(first) == canonical(second)


def absolute(location: str) -> str:
    return location if scheme_of(location) else os.path.abspath(location)


def hub_repository(location: str) -> tuple[str, str | None] | None:
    """`owner/repo` and any revision, for the top of a repository on the Hub or of a download in its cache."""
    if match := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/?", location):
        return match[1], match[2] and unquote(match[2])
    match = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]+)/?$", location)
    return (f"{match[1]}/{match[2]}", match[3]) if match else None


def refuse_hub_page(location: str) -> None:
    if page := _HUB_PAGE.fullmatch(location):
        revision = "" if page[2] in (None, "main") else f"@{page[2]}"
        url = f"hf://{page[1]}{revision}{unquote(page[3] or '')}".rstrip("/")
        raise UsageError(f"{location} is a page for a browser. For the files that it shows, write {url}")


def hub_name(location: str) -> str | None:
    """`owner/repo`, if this is the top of a repository's main branch on the Hub."""
    name, revision = hub_repository(location) or (None, None)
    return None if revision else name


def looks_like_a_repository(location: str) -> bool:
    """Whether this is `owner/repo`, and no folder here has the owner's name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location)) and not os.path.exists(
        location.partition("/")[0]
    )
