"""What Inductor and Triton need to work in a runner."""

import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_GRACE_SECONDS = 0.2
_MOST_CHARACTERS = 30_000
_BOILERPLATE = re.compile(
    r"^(?:(?:import|from) .*|\w+ = (?:torch\.|AsyncCompile).*| *(?:triton|inductor)_meta=.*| *assert_\w+\(.*|# +%.*"
    r"|# (?:kernel path|AOT ID|Graph fragment|Source node|  ).*|triton_helpers\.set_driver.*)\n",
    re.MULTILINE,
)


def stop_compilers() -> None:
    """Stops Inductor's compile workers before timing.

    A small graph is compiled before the pool is up, and its start would go on for ten seconds.
    """
    inductor = sys.modules.get("torch._inductor.async_compile")
    if inductor is None:
        return
    for pool in getattr(inductor, "_pool_set", ()):
        if process := getattr(pool, "process", None):
            threading.Timer(_GRACE_SECONDS, process.kill).start()
    inductor.shutdown_compile_workers()


def allow_autotuning() -> None:
    """Without a GPU, Triton has no timer. Each configuration still runs, as on a GPU, and the first one wins."""

    def run_once(kernel: Callable[[], Any], **_: Any) -> list[float]:
        kernel()
        return [1.0, 1.0, 1.0]

    with suppress(ImportError):
        from triton.runtime.autotuner import Autotuner

        Autotuner.do_bench = staticmethod(run_once)  # pyright: ignore


def generated_code() -> list[str]:
    """Inductor's kernels and the code that calls them, without its imports, metadata and benchmark."""
    from torch._inductor.codecache import PyCodeCache

    found, room = [], _MOST_CHARACTERS
    for path in dict.fromkeys(module.__file__ for module in PyCodeCache.modules if hasattr(module, "call")):
        text = Path(path or "").read_text(encoding="utf-8", errors="replace")
        text = re.split(r"^def (?:get_args|benchmark_compiled_module)\(", text, flags=re.MULTILINE)[0]
        if room > 0:
            found.append(re.sub(r"\n{3,}", "\n\n", _BOILERPLATE.sub("", text)).strip()[:room])
            room -= len(found[-1])
    return found
