"""Tells a problem's format from its content, and which files belong to it. Nothing here runs the problem."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from kernelloop.errors import ProblemError

from ..blobs import Content, LazyFiles, content_at
from ..formats.files import ProblemFiles
from ..formats.table import FORMATS
from ..spec import Problem


class FolderFiles(LazyFiles):
    """Files by relative path, read when asked for from the first of the folders that has them."""

    def __init__(self, *roots: Path) -> None:
        self._roots = roots

    def locate(self, path: str) -> Path | None:
        # Unlike Path.is_file, this does not raise on a name that is too long or not permitted.
        return next((root / path for root in self._roots if os.path.isfile(root / path)), None)  # noqa: PTH113

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self.locate(path) is not None

    def content(self, path: str) -> Content:
        if found := self.locate(path):
            return content_at(found)
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        """The top level only: deeper files are found by name."""
        return iter({path.name for root in self._roots for path in root.iterdir() if path.is_file()})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def recognize(name: str, files: Mapping[str, bytes], entry: str | None = None) -> Problem:
    """The problem in `files`, in the first format that claims them."""
    found = ProblemFiles(name, files, entry)
    try:
        return next(filter(None, (form.recognize(found) for form in FORMATS.values())))
    except ValidationError as error:
        raise ProblemError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
