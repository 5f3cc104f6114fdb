"""Build artifacts by content key. Only the worker writes here; compilers see copies and links."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelloop.settings import cache_bytes

_MANIFEST = "manifest.json"
_LARGE_BYTES = 64 * 2**20
_GROWTH_UNIT = 4096
_ABANDONED_SECONDS = 6 * 3600


class Cache:
    """An entry is a folder of files. It appears by one rename, so a killed build leaves none half written."""

    def __init__(self, root: Path, limit_bytes: int | None = None) -> None:
        self.root = root
        self.limit_bytes = limit_bytes or cache_bytes()

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A temporary folder on the cache's file system, so that entries can be linked into it."""
        folder = Path(tempfile.mkdtemp(dir=self._folder("work")))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def fetch(self, key: str, into: Path) -> bool:
        """Links the entry's files into a folder, where eviction cannot take them. A damaged entry is dropped."""
        entry = self.root / "entries" / key
        if not entry.is_dir():
            return False
        linked: list[Path] = []
        try:
            for name, fingerprint in json.loads((entry / _MANIFEST).read_text()).items():
                linked.append(into / name)
                link_or_copy(entry / name, into / name)
                if _fingerprint(into / name) != fingerprint:
                    raise ValueError(f"{name} has changed")
            os.utime(entry)
        except (OSError, ValueError, AttributeError):
            for path in linked:
                path.unlink(missing_ok=True)
            self._remove(entry)
            return False
        return True

    def publish(self, key: str, files: list[Path]) -> None:
        """Stores files under a key, if it can.

        If another build was first, or the disk is full, the caller still has its files.
        """
        with suppress(OSError), self.workspace() as workspace:
            entry = workspace / "entry"
            entry.mkdir()
            for path in files:
                link_or_copy(path, entry / path.name)
                if path.stat().st_size > _LARGE_BYTES:
                    with path.open("rb") as large:
                        os.fsync(large.fileno())
            (entry / _MANIFEST).write_text(json.dumps({path.name: _fingerprint(entry / path.name) for path in files}))
            size = _size(entry)
            entry.rename(self._folder("entries") / key)
            self._account(size)

    @contextmanager
    def building(self, key: str, while_waiting: Callable[[], None]) -> Iterator[None]:
        """Lets one thread on this machine build a costly entry while the others wait. A kill releases it."""
        with (self._folder("locks") / key).open("w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    while_waiting()
                    time.sleep(0.05)
            yield

    def _account(self, size: int) -> None:
        """Notes the cache's growth, and evicts once that reaches a twentieth of the limit, since listing every entry is
        slow.

        The length of a file counts the growth, which makes appending an atomic addition between processes.
        """
        with (self.root / "growth").open("ab", buffering=0) as growth:
            growth.write(bytes(size // _GROWTH_UNIT + 1))
            if growth.tell() * _GROWTH_UNIT > self.limit_bytes // 20:
                growth.truncate(0)
                self._evict(self.limit_bytes - self.limit_bytes // 20)

    def _evict(self, room: int) -> None:
        entries = []
        for entry in self._folder("entries").iterdir():
            with suppress(OSError):
                entries.append((entry.stat().st_mtime_ns, _size(entry), entry))
        for _, size, entry in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                self._remove(entry)
        for left in [*self._folder("work").iterdir(), *self._folder("locks").iterdir()]:
            with suppress(OSError):
                if left.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(left) if left.is_dir() else left.unlink()

    def _remove(self, entry: Path) -> None:
        with suppress(OSError), self.workspace() as workspace:
            entry.rename(workspace / "removed")

    def _folder(self, name: str) -> Path:
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def build_cache(cache: Path) -> Cache:
    """The part of kernelloop's cache folder that holds builds."""
    return Cache(cache.resolve() / "builds")


def link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy2(source, target)


def _fingerprint(path: Path) -> str:
    """Identifies a cached file's content.

    Large files go by size and time, since hashing a precompiled header would take longer than using it.
    """
    stat = path.stat()
    if stat.st_size > _LARGE_BYTES:
        return f"{stat.st_size}@{stat.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.iterdir())
