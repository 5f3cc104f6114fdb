"""The slow way that is always right: torch's own build, in the sandbox."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from .job import Job, Step, command
from .linking import library_env, list_symbols
from .request import BuildRequest, ToolchainError
from .targets import Targets

_NINJA_NOISE = re.compile(r"^(\[\d+/\d+\] |FAILED: |ninja: (build stopped|Entering)|\S+ -M?MD -MF |W\d{4} ).*\n", re.M)


def build_stock(job: Job, request: BuildRequest, targets: Targets) -> Step:
    if not shutil.which("ninja") and not Path(sys.executable).with_name("ninja").exists():
        raise ToolchainError("torch's build needs ninja. Install it: `pip install ninja`.")
    files = {f"src/{name}": text for name, text in request.files.items()}
    folder = job.new_folder(files | {"request.json": request.model_dump_json(exclude={"files"})})
    build = command(sys.executable, "-P", Path(__file__).with_name("stock_main.py"))
    env = library_env(job) | {"TORCH_CUDA_ARCH_LIST": targets.arch_list, "NVCC_APPEND_FLAGS": "--resource-usage"}
    step = job.run(f"{build} && {list_symbols(request)}", folder, env)
    return replace(step, log=_NINJA_NOISE.sub("", step.log))
