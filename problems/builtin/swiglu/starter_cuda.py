"""Bias, gate and product in one Triton kernel."""

import torch
import torch.nn as nn
import triton
import triton.language as tl

KNOBS = {"BLOCK": [512, 1024, 2048], "WARPS": [4, 8]}
BLOCK = 1024
WARPS = 4


@triton.jit
def gate_kernel(x, bias, out, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    gate = tl.load(x + 2 * row * width + column, inside) + tl.load(bias + column, inside)
    value = tl.load(x + (2 * row + 1) * width + column, inside) + tl.load(bias + width + column, inside)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * value, inside)


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.tiles = triton.cdiv(width, BLOCK)
        self.bias = nn.Parameter(0.1 * torch.randn(2 * width))

    def forward(self, x):
        out = x.new_empty(x.shape[0], self.width)
        gate_kernel[(x.shape[0], self.tiles)](x.contiguous(), self.bias, out, self.width, BLOCK, num_warps=WARPS)
        return out
