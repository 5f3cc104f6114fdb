"""Builds the C++ kernels of all operators as one extension. They take fp32, fp16 and bf16, and compute in fp32."""

from pathlib import Path
from typing import Any

from torch.utils.cpp_extension import load_inline

_COMMON = Path(__file__).with_name("cpu_common.cpp")
_KERNELS = sorted(_COMMON.parent.glob("*/cpu.cpp"))

extension: Any = load_inline(
    "kernelloop_ops",
    "\n".join(path.read_text(encoding="utf-8") for path in (_COMMON, *_KERNELS)),
    functions=[f"{path.parent.name}_kernel" for path in _KERNELS],
    extra_cflags=["-O3", "-march=native", "-fopenmp", "-ffp-contract=fast"],
)
