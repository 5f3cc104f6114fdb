"""The kernels for a CPU, in C++, for fp32, fp16 and bf16. All arithmetic is done in fp32."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = Path(__file__).with_name("cpu.cpp").read_text(encoding="utf-8")
extension: Any = load_inline(
    "transformer_parts",
    SOURCE,
    functions=["rms_norm", "project", "attend"],
    extra_cflags=["-O3", "-march=native", "-fopenmp", "-ffp-contract=fast"],
)
rms_norm, attend = extension.rms_norm, extension.attend
NATIVE = {
    torch.float32: True,
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}


def projector(*held: Any) -> Any:
    return lambda x, residual, counter: extension.project(x, *held, residual, counter)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """For many rows. Where the processor has no products in a narrow type, widening is many times quicker."""
    if NATIVE[x.dtype]:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
