"""One pass over each row, with torch's own dropout mask computed in the kernel and never stored."""

from pathlib import Path

import torch
import torch.nn as nn
from torch.utils.cpp_extension import load_inline

KNOBS = {"THREADS": [64, 128, 256]}
THREADS = 128

SOURCE = Path(__file__).with_name("fused.cu").read_text()

extension = load_inline(
    name="dropout_layer_norm",
    cpp_sources=(
        "torch::Tensor fused("
        "torch::Tensor x, torch::Tensor residual, torch::Tensor weight, torch::Tensor bias, double p);"
    ),
    cuda_sources=[f"constexpr int THREADS = {THREADS};", SOURCE],
    functions=["fused"],
)


class ModelNew(nn.Module):
    def __init__(self, width, p):
        super().__init__()
        self.p = p
        self.weight = nn.Parameter(1.0 + 0.1 * torch.randn(width))
        self.bias = nn.Parameter(0.1 * torch.randn(width))

    def forward(self, x, residual):
        return extension.fused(x, residual, self.weight, self.bias, self.p)
