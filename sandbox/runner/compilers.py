"""Inductor's pool of compilers, which must be gone before calls are timed."""

import sys
import threading

_GRACE_SECONDS = 0.2


def stop_compilers() -> None:
    """A small graph is compiled before the pool is up, and waiting for that would take ten seconds."""
    inductor = sys.modules.get("torch._inductor.async_compile")
    if inductor is None:
        return
    for pool in getattr(inductor, "_pool_set", ()):
        if process := getattr(pool, "process", None):
            threading.Timer(_GRACE_SECONDS, process.kill).start()
    inductor.shutdown_compile_workers()
