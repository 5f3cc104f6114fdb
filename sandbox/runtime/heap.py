"""Makes glibc's allocator keep what is freed, as torch's own does on a GPU.

By default it hands memory back to the system or not by the luck of the heap's layout. The page faults that follow can
make one process five times as slow as another that runs the same code.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MOST_KEPT_BYTES, _PIECE_BYTES = 2**30, 2**21
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _USUAL_MMAP_MAX = -1, -4, 65536
_TUNABLES = {
    # glibc's limit.
    "mmap_threshold": 2**25,
    "trim_threshold": _MOST_KEPT_BYTES,
    # These caches hold on to the scraps around an aligned block, which is then too small to serve its own size again.
    "tcache_count": 0,
    "mxfast": 0,
}
KEEPING_ENV = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())}


class _HeapTotals(ctypes.Structure):
    """`struct mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t))


_LIBC = ctypes.CDLL(None)


class LargeBlocks:
    """Keeps freed blocks of 32 MiB or more in the heap, from glibc 2.33 on.

    By default each is mapped anew, unless the heap happens to have room.
    """

    def __init__(self) -> None:
        self._lent_bytes = 0

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keeps them during timed calls.

        A runner with many gives them back between its turns, and takes them again before the clock starts.
        """
        if not hasattr(_LIBC, "mallinfo2"):  # Before glibc 2.33.
            yield
            return
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        try:
            _touch(self._lent_bytes)
            yield
        finally:
            _LIBC.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
            _LIBC.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
            self._give_back()

    def _give_back(self) -> None:
        _LIBC.mallinfo2.restype = _HeapTotals
        if (free := _LIBC.mallinfo2().free_bytes) > _MOST_KEPT_BYTES:
            release_free_memory()
            # Touching spills a little past the heap's end, which must not add up from turn to turn.
            self._lent_bytes = free if free > 1.1 * self._lent_bytes else self._lent_bytes


def _touch(size: int) -> None:
    """Faults this many bytes in. It goes in pieces, which fill the heap's holes before its end."""
    pieces = [b"x" * _PIECE_BYTES for _ in range(size // _PIECE_BYTES)]
    pieces.clear()


def release_free_memory() -> None:
    with suppress(AttributeError):
        _LIBC.malloc_trim(0)
