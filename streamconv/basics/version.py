from __future__ import annotations

from functools import cache

__version__ = "0.5.0"


@cache
def build_id() -> str:
    """Tells apart two commits that share a version number, as installs from a git URL do."""
    import hashlib  # Imported late, as a command cannot yet handle Ctrl-C while this module loads.
    from pathlib import Path

    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:16]}"
