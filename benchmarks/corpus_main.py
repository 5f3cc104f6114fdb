"""A script, run confined: imports each source in `sources.json`, and saves its first CUDA build request."""

import contextlib
import inspect
import json
import os
import runpy
import signal
from pathlib import Path

from kernelloop.sandbox.compile import intercept
from kernelloop.sandbox.compile.request import BuildReply, BuildRequest


def save_first_request(source: str, target: Path) -> None:
    def ask(request: BuildRequest) -> BuildReply:
        if request.uses_cuda:
            target.write_text(request.model_dump_json())
            os._exit(0)
        return BuildReply(ok=True)

    intercept.install(ask, load=False)
    target.with_suffix(".py").write_text(source)
    names = runpy.run_path(str(target.with_suffix(".py")))
    # A build on first use is nearly always in a function without arguments.
    for function in filter(inspect.isfunction, list(names.values())):
        if "load_inline" in function.__code__.co_names:
            with contextlib.suppress(Exception):
                function()


def main() -> None:
    import torch.utils.cpp_extension  # Once, for all the forks.

    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    for index, source in enumerate(json.loads(Path("sources.json").read_text())):
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            signal.alarm(10)
            save_first_request(source, Path(f"{index}.json").absolute())
        finally:
            os._exit(0)


if __name__ == "__main__":
    main()
