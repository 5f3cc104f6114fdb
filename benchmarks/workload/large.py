"""A problem with 1.6 billion weights, which are drawn on the CPU."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.Parameter(torch.randn(128, 4096, 3072).mul_(0.02).bfloat16())

    def forward(self, x):
        return torch.bmm(x, self.experts)


def get_inputs():
    return [torch.randn(128, 16, 4096, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
