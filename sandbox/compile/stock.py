"""The slow way that is always right: torch's own build, in the sandbox."""

import re
import shutil
import sys
from pathlib import Path

from kernelloop.errors import ToolchainError

from .toolchain.job import BuildJob, command
from .toolchain.linking import import_fault, library_env, list_symbols
from .toolchain.plan import BuildPlan, Built

_NINJA_NOISE = re.compile(r"^(\[\d+/\d+\] |FAILED: |ninja: (build stopped|Entering)|\S+ -M?MD -MF |W\d{4} ).*\n", re.M)


def build_stock(job: BuildJob, plan: BuildPlan, reason: str) -> Built:
    request = plan.request
    if not shutil.which("ninja") and not Path(sys.executable).with_name("ninja").exists():
        raise ToolchainError("torch's build needs ninja. Install it: `pip install ninja`.")
    files = {f"src/{name}": text for name, text in request.files.items()}
    folder = job.new_folder(files | {"request.json": request.model_dump_json(exclude={"files"})})
    build = command(sys.executable, "-P", Path(__file__).with_name("stock_main.py"))
    env = library_env(job, request) | {
        "TORCH_CUDA_ARCH_LIST": plan.targets.arch_list,
        "NVCC_APPEND_FLAGS": "--resource-usage",
    }
    step = job.run(f"{build} && {list_symbols(request)}", folder, env)
    fault = import_fault(request, step) if step.ok else None
    libraries = [step.artifact(f"{request.name}.so")] if step.ok and not fault else []
    return Built("stock", reason, fault or _NINJA_NOISE.sub("", step.log), libraries)
