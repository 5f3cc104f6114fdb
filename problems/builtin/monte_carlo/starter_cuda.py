"""One thread for each path, which keeps its state in registers and draws torch's own random stream."""

from pathlib import Path

import torch.nn as nn
from torch.utils.cpp_extension import load_inline

KNOBS = {"THREADS": [64, 128, 256], "UNROLL": [1, 4]}
THREADS = 128
UNROLL = 4

SOURCE = Path(__file__).with_name("paths.cu").read_text()

extension = load_inline(
    name="monte_carlo_paths",
    cpp_sources=(
        "std::tuple<torch::Tensor, torch::Tensor> simulate("
        "torch::Tensor spot, torch::Tensor volatility, int64_t steps, double rate, double dt);"
    ),
    cuda_sources=[f"constexpr int THREADS = {THREADS}, UNROLL = {UNROLL};", SOURCE],
    functions=["simulate"],
)


class ModelNew(nn.Module):
    def __init__(self, steps, rate, years):
        super().__init__()
        self.steps = steps
        self.rate = rate
        self.dt = years / steps

    def forward(self, spot, volatility):
        return extension.simulate(spot, volatility, self.steps, self.rate, self.dt)
