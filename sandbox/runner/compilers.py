"""What Inductor and Triton need to work in a runner."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_GRACE_SECONDS = 0.2


def stop_compilers() -> None:
    """Before timing. A small graph is compiled before Inductor's pool is up, which would take ten seconds."""
    inductor = sys.modules.get("torch._inductor.async_compile")
    if inductor is None:
        return
    for pool in getattr(inductor, "_pool_set", ()):
        if process := getattr(pool, "process", None):
            threading.Timer(_GRACE_SECONDS, process.kill).start()
    inductor.shutdown_compile_workers()


def allow_autotuning() -> None:
    """Triton's interpreter has no timer. Each configuration still runs, as on a GPU, and the first one wins."""

    def run_once(kernel: Callable[[], Any], **_: Any) -> list[float]:
        kernel()
        return [1.0, 1.0, 1.0]

    with suppress(ImportError):
        from triton.runtime.autotuner import Autotuner

        Autotuner.do_bench = staticmethod(run_once)  # pyright: ignore
