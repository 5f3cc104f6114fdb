"""The GPUs that a kernel can be written and compiled for on a machine that has none."""

import re
from dataclasses import dataclass

_SHARED_KIB = {"7.5": 64, "8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "10.0": 227, "12.0": 99}
"""The most shared memory for one block, by compute capability."""


@dataclass(frozen=True)
class TargetGpu:
    name: str
    arch: str
    """Compute capability."""
    multiprocessors: int
    memory_gib: int
    bandwidth_gbps: int

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB[self.arch] * 1024

    @property
    def label(self) -> str:
        return f"sm_{self.arch.replace('.', '')} ({self.name})"


TARGET_GPUS = (
    TargetGpu("T4", "7.5", 40, 16, 320),
    TargetGpu("A100", "8.0", 108, 80, 2039),
    TargetGpu("A10", "8.6", 72, 24, 600),
    TargetGpu("RTX3090", "8.6", 82, 24, 936),
    TargetGpu("L40S", "8.9", 142, 48, 864),
    TargetGpu("L4", "8.9", 58, 24, 300),
    TargetGpu("RTX4090", "8.9", 128, 24, 1008),
    TargetGpu("H100", "9.0", 132, 80, 3350),
    TargetGpu("H200", "9.0", 132, 141, 4800),
    TargetGpu("B200", "10.0", 148, 180, 8000),
    TargetGpu("RTX5090", "12.0", 170, 32, 1792),
)
"""An architecture stands for the first that has it."""


def find_target(name: str) -> TargetGpu:
    """Finds a GPU by a name such as `H100` or `NVIDIA GeForce RTX 4090`, or by an architecture: `sm_90` or `9.0`."""
    words = re.findall(r"RTX\d+|[A-Z0-9]+", re.sub(r"RTX[ _-]", "RTX", name.upper()))
    number = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", name.strip().lower())
    for gpu in TARGET_GPUS:
        if gpu.name in words or (number and gpu.arch == f"{number[1]}.{number[2]}"):
            return gpu
    names = ", ".join(gpu.name for gpu in TARGET_GPUS)
    raise ValueError(f"name one of {names}, or the architecture of one, such as sm_90")
