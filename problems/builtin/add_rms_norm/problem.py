"""A residual connection and RMS norm, returning both the normalised rows and the new residual."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(1.0 + 0.1 * torch.randn(width))

    def forward(self, x, residual):
        total = x + residual
        return total * torch.rsqrt(total.square().mean(dim=-1, keepdim=True) + self.eps) * self.weight, total


rows = 2048
width = 2048


def get_inputs():
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs():
    return [width, 1e-6]
