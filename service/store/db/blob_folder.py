"""A folder of files that are named by their SHA-256. None is ever changed, or seen half written."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from kernelloop.errors import InfraError, Unavailable

from ....problems.blobs import Blob, chunks_in

_ABANDONED_SECONDS = 86_400


class _KeptBlob(Blob):
    fault = InfraError


class BlobFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, digest: str) -> Path:
        return self.root / digest

    def size(self, digest: str) -> int | None:
        """None if it is not here."""
        with contextlib.suppress(FileNotFoundError):
            return self.path(digest).stat().st_size
        return None

    def blob(self, digest: str, size: int) -> Blob:
        return _KeptBlob(partial(_read, self.path(digest)), size, digest)

    def write(self, blob: Blob, when_verified: Callable[[], None] = lambda: None) -> int:
        """Copy it in, and return its size. It appears only after `when_verified` has returned."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, name = tempfile.mkstemp(prefix="partial-", dir=self.root)
            try:
                with os.fdopen(handle, "wb") as file:
                    size = sum(map(file.write, blob.chunks()))
                    file.flush()
                    os.fsync(handle)
                when_verified()
                Path(name).replace(self.path(blob.digest))
            finally:
                Path(name).unlink(missing_ok=True)
            _sync_folder(self.root)
        except OSError as error:
            code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "store_unavailable"
            raise Unavailable(f"Cannot write to {self.root}: {error.strerror}. Nothing was stored.", code) from None
        return size

    def remove(self, digest: str) -> int:
        """Returns the bytes that are freed."""
        size = self.size(digest) or 0
        self.path(digest).unlink(missing_ok=True)
        return size

    def remove_abandoned(self) -> None:
        """Remove what a process was writing when it was killed."""
        for path in self.root.glob("partial-*"):
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()


def _read(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from chunks_in(file)
    except OSError as error:
        advice = "That folder belongs with the database: restore it, or give every server the same one."
        raise InfraError(f"Cannot read the stored file {path}: {error.strerror}. {advice}", "blob_missing") from None


def _sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
