"""Files that people give by mistake, known by their first bytes."""

from __future__ import annotations

import re

SIGNATURE_BYTES = 512

_UNPACK = "streamconv has to seek in it, so unpack it first"
_ONLY_EASYLM = "Give a checkpoint that EasyLM or flax saved, or the whole of a Hugging Face folder"

# What a download gone wrong leaves in place of any file.
_BAD_DOWNLOADS = (
    (rb"\Z", "empty. The save or the download did not finish; fetch it again"),
    (
        rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)",
        "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)",
        "an HTML or XML page, such as a login or error page. Download the file itself "
        "(on the Hugging Face Hub, use /resolve/ in place of /blob/)",
    ),
    (rb"\x1f\x8b", f"gzip-compressed. {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"zstd-compressed. {_UNPACK}"),
    (rb"\xfd7zXZ\x00", f"xz-compressed. {_UNPACK}"),
    (rb"BZh[1-9]", f"bzip2-compressed. {_UNPACK}"),
    (rb"\x04\x22\x4d\x18", f"lz4-compressed. {_UNPACK}"),
    (rb"7z\xbc\xaf\x27\x1c", f"a compressed 7z archive. {_UNPACK}"),
    (rb"[^\x00]{1,99}\x00.{150,255}(?<=^.{257})ustar", f"a tar archive. {_UNPACK}"),
)

_OTHER_FORMATS = (
    (
        rb"PK\x03\x04.*data\.pkl|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",
        f"a PyTorch file. {_ONLY_EASYLM}",
    ),
    (rb"PK\x03\x04", f"a compressed zip archive. {_UNPACK}"),
    (rb"GGUF", f"a GGUF file, which llama.cpp loads as it is. {_ONLY_EASYLM}"),
    (rb".{4}\x00{4}\{", f"a safetensors file, so it is already converted. {_ONLY_EASYLM}"),
    (
        rb"\x80[\x02-\x05]",
        "a Python pickle, such as metadata.pkl. Give the checkpoint beside it, usually streaming_params",
    ),
)


def _first_match(signatures: tuple[tuple[bytes, str], ...], head: bytes) -> str | None:
    head = head[:SIGNATURE_BYTES]
    return next((kind for pattern, kind in signatures if re.match(pattern, head, re.DOTALL)), None)


def bad_download(head: bytes) -> str | None:
    """What the file is and what to do about it, to follow "FILE is"."""
    return _first_match(_BAD_DOWNLOADS, head)


def foreign_kind(head: bytes) -> str | None:
    """The same, for a file that should be a checkpoint."""
    return _first_match(_BAD_DOWNLOADS + _OTHER_FORMATS, head)
