"""Files that people give by mistake, known by their first bytes."""

from __future__ import annotations

import re

SIGNATURE_BYTES = 512

_UNPACK = "streamconv has to seek in it, so unpack it first"
_GIVE_THE_FOLDER = "Give the whole folder that holds it, with its config.json or params.json"

# What a download gone wrong leaves in place of any file.
_BAD_DOWNLOADS = (
    (rb"\Z", "empty. If it is still being saved or downloaded, wait for that. Otherwise fetch it again"),
    (
        rb"\x00{%d}" % SIGNATURE_BYTES,
        "filled with zeros at its start, as a download is until its data arrives. Let the download finish",
    ),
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

OLD_PYTORCH = "a PyTorch file in the format from before version 1.6"

# Sound files: what each is, and what to do if it was given as a checkpoint.
_OTHER_FORMATS = (
    (rb"PK\x03\x04.*data\.pkl", "a PyTorch file", _GIVE_THE_FOLDER),
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46", OLD_PYTORCH, _GIVE_THE_FOLDER),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (
        rb"GGUF",
        "a GGUF file",
        "llama.cpp loads it as it is. Give an EasyLM checkpoint or a Hugging Face folder",
    ),
    (rb".{4}\x00{4}\{", "a safetensors file", _GIVE_THE_FOLDER),
    (
        rb"\x80[\x02-\x05]",
        "a Python pickle",
        "If it is a trainer's metadata.pkl, give the checkpoint beside it, usually streaming_params",
    ),
)


def _starts_with(pattern: bytes, head: bytes) -> bool:
    return bool(re.match(pattern, head[:SIGNATURE_BYTES], re.DOTALL))


def bad_download(head: bytes) -> str | None:
    """What the file is and what to do about it, to follow "FILE is"."""
    return next((kind for pattern, kind in _BAD_DOWNLOADS if _starts_with(pattern, head)), None)


def foreign_kind(head: bytes) -> str | None:
    """Like `bad_download`, for a file that should be a checkpoint. It also knows other sound formats."""
    kinds = (f"{kind}. {advice}" for pattern, kind, advice in _OTHER_FORMATS if _starts_with(pattern, head))
    return bad_download(head) or next(kinds, None)


def other_format(head: bytes) -> str | None:
    """Only what a sound file is, such as "a GGUF file"."""
    return next((kind for pattern, kind, _ in _OTHER_FORMATS if _starts_with(pattern, head)), None)


def not_as_named(head: bytes, expected: str) -> str:
    """To follow "FILE is", where the file's name says that it is `expected`, and its first bytes do not."""
    found = other_format(head)
    return bad_download(head) or (
        f"{found}, although its name is that of {expected}. Give it the name that it was saved with"
        if found
        else f"not {expected}: it does not start as one does. Check that it is the right file"
    )
