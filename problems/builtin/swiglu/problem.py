"""A bias and the SwiGLU activation, applied to the two halves of a projection."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(0.1 * torch.randn(2 * width))

    def forward(self, x):
        gate, value = (x + self.bias).chunk(2, dim=-1)
        return F.silu(gate) * value


rows = 2048
width = 2048


def get_inputs():
    return [torch.randn(rows, 2 * width)]


def get_init_inputs():
    return [width]
