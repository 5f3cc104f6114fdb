"""Makes glibc's allocator keep what is freed, as torch's own does on a GPU.

By default it hands memory back to the system or not by the luck of the heap's layout. The page faults that follow can
make one process three times as slow as another that runs the same code.
"""

import ctypes
from contextlib import suppress

_TUNABLES = {
    # glibc's limit. Larger blocks are mapped anew each time, in every process alike.
    "mmap_threshold": 2**25,
    "trim_threshold": 2**30,
    # These caches hold on to the scraps around an aligned block, which is then too small to serve its own size again.
    "tcache_count": 0,
    "mxfast": 0,
}
KEEPING_ENV = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())}


def release_free_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
