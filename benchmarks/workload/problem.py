"""A small problem: a scaled SiLU. The benchmark rewrites SCALE and LENGTH to make many."""

import torch

SCALE = 2.0
LENGTH = 262_144


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.silu(x * SCALE)


def get_inputs():
    return [torch.randn(LENGTH)]


def get_init_inputs():
    return []
