"""The whole sweep in one kernel, which draws torch's own random stream inside itself."""

from pathlib import Path

import torch
import torch.nn as nn
from torch.utils.cpp_extension import load_inline

KNOBS = {"THREADS": [256, 512, 1024]}
THREADS = 512

SOURCE = Path(__file__).with_name("sweep.cu").read_text()

extension = load_inline(
    name="gibbs_sweep",
    cpp_sources="torch::Tensor sweep(torch::Tensor x, torch::Tensor precision, torch::Tensor mu);",
    cuda_sources=[f"constexpr int THREADS = {THREADS};", SOURCE],
    functions=["sweep"],
)


class ModelNew(nn.Module):
    def __init__(self, dim):
        super().__init__()
        L = torch.randn(dim, dim) * 0.1
        self.register_buffer("precision", L @ L.t() + torch.eye(dim) * 2.0)
        self.register_buffer("mu", torch.zeros(dim))

    def forward(self, x):
        return extension.sweep(x, self.precision, self.mu)
