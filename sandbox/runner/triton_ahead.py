"""Has Triton compile without a GPU. Its kernels go into its cache, and are not launched."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime import JITFunction, driver

from .compilers import allow_autotuning

_WARP = 32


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


def compile_only(arch: str) -> None:
    gpu: Any = _AbsentGpu(arch)
    run = JITFunction.run

    def compile_kernel(self: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel: Any = run(self, *args, warmup=True, **kwargs)
        # Triton's host code takes as long to compile as a small kernel. It needs the driver's library.
        with suppress(Exception):
            _ = gpu.utils, CudaLauncher(kernel.src, kernel.metadata)
        return kernel

    driver.set_active(gpu)
    JITFunction.run = compile_kernel  # pyright: ignore
    allow_autotuning()
