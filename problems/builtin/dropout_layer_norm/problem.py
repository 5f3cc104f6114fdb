"""Dropout, a residual connection and layer norm, as at the end of a transformer block in training."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width, p):
        super().__init__()
        self.p = p
        self.weight = nn.Parameter(1.0 + 0.1 * torch.randn(width))
        self.bias = nn.Parameter(0.1 * torch.randn(width))

    def forward(self, x, residual):
        mixed = F.dropout(x, self.p, training=True) + residual
        return F.layer_norm(mixed, self.weight.shape, self.weight, self.bias, eps=1e-5)


rows = 4096
width = 1024
p = 0.1


def get_inputs():
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs():
    return [width, p]
