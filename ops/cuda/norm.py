"""RMS norm, with or without a residual."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
from typing import Any

import torch
import triton
import triton.language as tl

from .launching import launch, load_fp32


@triton.jit
def norm_kernel(x, residual, weight, out, totals, width, eps, offset, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = load_fp32(x + at, inside)
    if residual is not None:
        row += load_fp32(residual + at, inside)
        tl.store(totals + at, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + at, row * scale * (load_fp32(weight + column, inside) + offset), inside)


def rms_norm(x: torch.Tensor, residual: Any, weight: torch.Tensor, eps: float, offset: float) -> tuple[Any, Any]:
    """With a residual, the sum is normalised, and returned too."""
    out, totals, width = torch.empty_like(x), x if residual is None else torch.empty_like(x), x.shape[-1]
    block = 1 << (width - 1).bit_length()
    launch(norm_kernel, (x.numel() // width, 1, 1), (x, residual, weight, out, totals), (), (width, eps, offset, block))
    return out, totals
