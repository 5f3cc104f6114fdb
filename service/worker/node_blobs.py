"""The copies of problems' data files on a Ray node. The server sends those that are missing, in pieces."""

import contextlib
import os
import time
from collections.abc import Iterable

from kernelloop.settings import cache_bytes, cache_folder

from ...problems.blobs import FileSet
from ...problems.spec import Problem
from ..store.db.blob_folder import BlobFolder

_IN_USE_SECONDS = 3600


class NodeBlobs:
    def __init__(self) -> None:
        self._folder = BlobFolder(cache_folder() / "blobs")

    def missing(self, digests: Iterable[str]) -> list[str]:
        """The others count as just used."""
        absent = []
        for digest in digests:
            try:
                os.utime(self._folder.path(digest))
            except FileNotFoundError:
                absent.append(digest)
        if absent:
            self._make_room()
        return absent

    def receive(self, transfer: str, piece: bytes, digest: str | None) -> None:
        """The last piece of a transfer comes with the digest. Whoever reads the file checks that."""
        self._folder.root.mkdir(mode=0o700, exist_ok=True)
        partial = self._folder.root / f"partial-{transfer}"
        try:
            with partial.open("ab") as file:
                file.write(piece)
                file.flush()
                if digest is not None:
                    os.fsync(file.fileno())
                    partial.replace(self._folder.path(digest))
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def with_copies(self, problem: Problem) -> Problem:
        copies = {path: self._folder.blob(blob.digest, blob.size) for path, blob in problem.data.items()}
        return problem.model_copy(update={"files": FileSet(problem.files) | copies})

    def _make_room(self) -> None:
        """Past the cache's limit the least recently used go, but none that an attempt may be about to read."""
        with contextlib.suppress(FileNotFoundError):  # Another of the node's actors is at it.
            files = sorted((x.stat().st_mtime, x.stat().st_size, x) for x in self._folder.root.iterdir())
            excess = sum(size for _, size, _ in files) - cache_bytes()
            for used, size, path in files:
                if excess > 0 and used < time.time() - _IN_USE_SECONDS:
                    path.unlink()
                    excess -= size
