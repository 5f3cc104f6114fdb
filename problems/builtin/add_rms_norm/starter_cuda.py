"""One Triton program for each row, which reads its inputs once."""

import torch
import torch.nn as nn
import triton
import triton.language as tl

KNOBS = {"WARPS": [4, 8, 16]}
WARPS = 8


@triton.jit
def norm_kernel(x, residual, weight, normed, totals, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(x + at, inside, other=0.0) + tl.load(residual + at, inside, other=0.0)
    tl.store(totals + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    tl.store(normed + at, total * scale * tl.load(weight + column, inside), inside)


class ModelNew(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.eps = eps
        self.block = triton.next_power_of_2(width)
        self.weight = nn.Parameter(1.0 + 0.1 * torch.randn(width))

    def forward(self, x, residual):
        x, residual = x.contiguous(), residual.contiguous()
        normed, totals = torch.empty_like(x), torch.empty_like(x)
        rows, width = x.shape
        norm_kernel[(rows,)](x, residual, self.weight, normed, totals, width, self.eps, self.block, num_warps=WARPS)
        return normed, totals
