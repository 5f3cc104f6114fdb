"""Keeps what a plan compiled, so that its package starts quickly on this machine."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from kernelloop.settings import cache_folder

FOLDER = "compiled"
"""Under the cache. `runtime/compile_cache.py` looks there."""
_LARGEST_BYTES, _MOST_BYTES = 2**29, 2**31


def keep_compile_cache(descriptor: int) -> str | None:
    """Returns its digest. Only a package whose manifest has that will load it. The oldest are deleted."""
    with suppress(OSError):
        if (size := os.fstat(descriptor).st_size) > _LARGEST_BYTES:
            return None
        digest = hashlib.sha256(content := os.pread(descriptor, size, 0)).hexdigest()
        (path := path_of(digest)).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        total = 0
        for other in sorted(path.parent.glob("*.zip"), key=lambda each: -each.stat().st_mtime):
            if (total := total + other.stat().st_size) > _MOST_BYTES:
                other.unlink()
        return digest
    return None


def path_of(digest: str) -> Path:
    return cache_folder() / FOLDER / f"{digest}.zip"
