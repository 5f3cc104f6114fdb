"""The whole sweep in C++, on tiles of chains that stay in the L1 cache."""

from pathlib import Path

import torch
import torch.nn as nn
from torch.utils.cpp_extension import load_inline

KNOBS = {"VECTORS": [4, 8]}
VECTORS = 8

SOURCE = Path(__file__).with_name("sweep.cpp").read_text()

extension = load_inline(
    name="gibbs_sweep_cpu",
    cpp_sources=[f"constexpr int VECTORS = {VECTORS};", SOURCE],
    functions=["sweep"],
    extra_cflags=["-O3", "-march=native", "-ffp-contract=fast"],
)


class ModelNew(nn.Module):
    def __init__(self, dim):
        super().__init__()
        L = torch.randn(dim, dim) * 0.1
        self.register_buffer("precision", L @ L.t() + torch.eye(dim) * 2.0)
        self.register_buffer("mu", torch.zeros(dim))

    def forward(self, x):
        return extension.sweep(x, self.precision, self.mu)
