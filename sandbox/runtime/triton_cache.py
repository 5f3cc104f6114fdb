"""Triton's cache, for Linux 5.13 to 5.18, whose Landlock refuses to move a file from one folder to another."""

import tempfile
from pathlib import Path

from triton.runtime.cache import FileCacheManager


class FlatCache(FileCacheManager):
    def put(self, data: object, filename: str, binary: bool = True) -> str:
        with tempfile.NamedTemporaryFile(dir=self.cache_dir, prefix="tmp.", delete=False) as draft:
            draft.write(data if isinstance(data, bytes) else str(data).encode())
        return str(Path(draft.name).replace(self._make_path(filename)))
