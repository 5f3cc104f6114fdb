"""The stored data files, with one caller's rights."""

from sqlalchemy import Connection

from kernelloop.errors import NotFound

from ...problems.blobs import Blob
from ..records.common import Caller
from ..store import blobs
from ..store.db.database import Database
from .core import require


class DirectBlobs:
    def __init__(self, database: Database, caller: Caller) -> None:
        self._database, self._folder, self._caller = database, database.blobs, caller

    def get(self, digest: str) -> Blob:
        with self._database.read() as connection:
            return self._usable(connection, digest)

    def claim(self, digest: str) -> Blob:
        """Keep a file that the caller has sent before, so that it need not be sent again."""
        require(self._caller, "submit", "upload files")
        with self._database.write() as connection:
            blobs.lock(connection)
            found = self._usable(connection, digest)
            blobs.claim(connection, digest, self._caller.name)
        return found

    def upload(self, blob: Blob) -> Blob:
        """Read it to its end, which proves that the caller has it, and keep it."""
        require(self._caller, "submit", "upload files")
        blobs.collect(self._database)

        def claim() -> None:
            with self._database.write() as connection:
                blobs.claim(connection, blob.digest, self._caller.name)

        size = self._folder.write(blob, claim)
        return self._folder.blob(blob.digest, size)

    def keep(self, blob: Blob) -> Blob:
        try:
            return self.claim(blob.digest)
        except NotFound:
            return self.upload(blob)

    def _usable(self, connection: Connection, digest: str) -> Blob:
        """Another's file is refused just as a missing one is, so that nobody learns who has what."""
        size = self._folder.size(digest) if blobs.may_use_blob(connection, self._caller, digest) else None
        if size is None:
            raise NotFound(f"You have no file with the SHA-256 {digest} here. Upload it.", "unknown_blob")
        return self._folder.blob(digest, size)
