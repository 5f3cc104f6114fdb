"""A problem's files, of which the large ones stay where they are and are read in chunks. Free of torch."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, ClassVar

from kernelloop.errors import KernelloopError, ProblemError

CHUNK_BYTES = 2**20
MOST_SOURCE_BYTES = 16 * 2**20
_SOURCE_SUFFIXES = {".py", ".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp", ".inl", ".inc", ".ptx", ".md"}
_DESCRIPTIONS = {
    *("task.yml", "capture.json", "recording.json", "config_forward.json", "config_backward.json"),
    *("definition.json", "workload.jsonl", "cases.json"),
}
"""What the formats read to tell what a problem is."""


class Blob:
    """A file's content that is not held in memory. `read` yields it in chunks, from the start each time."""

    fault: ClassVar[type[KernelloopError]] = ProblemError
    """Whose fault it is if the content is not that of its digest."""

    def __init__(self, read: Callable[[], Iterable[bytes]], size: int, digest: str | None = None) -> None:
        self.size, self._read, self._digest = size, read, digest

    @classmethod
    def of(cls, content: "Content") -> "Blob":
        return content if isinstance(content, Blob) else cls(partial(iter, [content]), len(content))

    @property
    def digest(self) -> str:
        """Its SHA-256."""
        if self._digest is None:
            for _ in self.chunks():
                pass
        assert self._digest is not None
        return self._digest

    def chunks(self) -> Iterator[bytes]:
        """Raises at the end if the content is not that of its digest."""
        total = hashlib.sha256()
        for chunk in self._read():
            total.update(chunk)
            yield chunk
        if self._digest not in (None, total.hexdigest()):
            message = f"The file with the SHA-256 {self._digest} has other content. It was changed or damaged."
            raise self.fault(message, "wrong_digest")
        self._digest = total.hexdigest()


Content = bytes | Blob


class LazyFiles(Mapping[str, bytes]):
    """Files by relative path. Indexing reads one whole, and `content` leaves a large one unread."""

    @abstractmethod
    def content(self, path: str) -> Content: ...

    def __getitem__(self, path: str) -> bytes:
        return bytes_of(self.content(path))


class FileSet(LazyFiles):
    def __init__(self, files: Mapping[str, Content]) -> None:
        self._contents = {path: content_of(files, path) for path in files}

    def content(self, path: str) -> Content:
        return self._contents[path]

    def __contains__(self, path: object) -> bool:
        return path in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def __or__(self, other: Mapping[str, Content]) -> "FileSet":
        return FileSet(self._contents | FileSet(other)._contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self.digests() == FileSet(other).digests()

    def digests(self) -> dict[str, str]:
        return {path: Blob.of(content).digest for path, content in self._contents.items()}


def content_of(files: Mapping[str, Content], path: str) -> Content:
    return files.content(path) if isinstance(files, LazyFiles) else files[path]


def bytes_of(content: Content) -> bytes:
    return content if isinstance(content, bytes) else b"".join(content.chunks())


def content_at(path: Path) -> Content:
    """A small file is read now. A large one must stay in place while it is in use."""
    size = path.stat().st_size
    return path.read_bytes() if size <= CHUNK_BYTES else Blob(partial(_read_file, path.absolute()), size)


def chunks_in(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK_BYTES), b"")


def is_source(path: str, content: Content) -> bool:
    """Whether it is code, or describes its problem. Any other file is data, and may hold weights."""
    return _has_source_name(path) and Blob.of(content).size <= MOST_SOURCE_BYTES


def check_source_sizes(files: FileSet) -> None:
    """Source is read whole, so an upload may hold only so much of it."""
    sizes = {path: Blob.of(files.content(path)).size for path in files if _has_source_name(path)}
    if sum(sizes.values()) > 4 * MOST_SOURCE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        message = f"The source files have over {4 * MOST_SOURCE_BYTES // 2**20} MB. The largest is {largest[:200]}."
        raise ProblemError(message, "too_large")


def _has_source_name(path: str) -> bool:
    return path in _DESCRIPTIONS or PurePosixPath(path).suffix in _SOURCE_SUFFIXES


def _read_file(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from chunks_in(file)
    except OSError as error:
        raise ProblemError(f"Cannot read {path}: {error.strerror}.") from None
