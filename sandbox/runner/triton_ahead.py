"""Has Triton compile without a GPU. Its kernels go into its cache, and are not launched."""

import io
import time
from contextlib import redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime import JITFunction, driver
from triton.runtime.errors import OutOfResources

from ..compile.resources import assembler_notes, kernel_resources
from ..compile.triton_record import MOST_KERNELS, TritonRecord
from ..devices.targets import TargetGpu
from .compilers import allow_autotuning

_WARP, _MOST_THREADS, _TENSOR_MEMORY_COLUMNS = 32, 1024, 512


class _AbsentGpu:
    def __init__(self, arch: str) -> None:
        self._target = GPUTarget("cuda", int(arch.replace(".", "")), _WARP)

    @cached_property
    def utils(self) -> CudaUtils:
        return CudaUtils()

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")


def compile_only(arch: str, target: TargetGpu | None, folder: Path) -> TritonRecord:
    """Returns the record of what is compiled from now on, which is kept in `folder` too.

    With a `target`, a kernel that it could not launch is refused here, as it would be there.
    """
    gpu: Any = _AbsentGpu(arch)
    run, record, compiled = JITFunction.run, TritonRecord(), set[str]()

    def compile_kernel(self: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        start, name = time.monotonic(), self.fn.__name__
        record.failed = sorted({*record.failed, name} - compiled)
        with redirect_stdout(io.StringIO()) as log:
            kernel: Any = run(self, *args, warmup=True, **kwargs)
        record.seconds += time.monotonic() - start
        if target:
            _require_room(kernel.metadata, target)
        else:
            # Triton's host code takes as long to compile as a small kernel. It needs the driver's library.
            with suppress(Exception):
                _ = gpu.utils, CudaLauncher(kernel.src, kernel.metadata)
        # The assembler does not see shared memory that is sized at the launch.
        facts = {"name": _name_of(kernel, kwargs), "shared_bytes": kernel.metadata.shared}
        new = [each.model_copy(update=facts) for each in kernel_resources(log.getvalue(), arch)]
        record.kernels = [*record.kernels, *new][:MOST_KERNELS]
        record.notes = [*dict.fromkeys([*record.notes, *assembler_notes(log.getvalue())])][:20]
        compiled.add(name)
        record.failed = sorted({*record.failed} - compiled)
        record.write(folder)
        return kernel

    knobs.nvidia.dump_ptxas_log = True
    driver.set_active(gpu)
    JITFunction.run = compile_kernel  # pyright: ignore
    allow_autotuning()
    return record


def _require_room(needs: Any, target: TargetGpu) -> None:
    """Raises Triton's `OutOfResources` if the kernel does not fit the target.

    An autotuner skips such a configuration.
    """
    for name, needed, limit in (
        ("shared memory", needs.shared, target.shared_bytes),
        ("threads", needs.num_warps * _WARP, _MOST_THREADS),
        ("tensor memory", getattr(needs, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS),
    ):
        if needed > limit:
            raise OutOfResources(needed, limit, name)


def _name_of(kernel: Any, keywords: dict[str, Any]) -> str:
    """A kernel's name, with the settings that tell an autotuner's configurations apart."""
    settings = [f"{name}={value}" for name, value in keywords.items() if type(value) is int and name != "num_ctas"]
    return (f"{kernel.name}({', '.join(settings)})" if settings else kernel.name)[:200]
