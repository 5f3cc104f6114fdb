"""A problem of one expression. The benchmark rewrites that, and the shape."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2


def get_inputs():
    return [torch.randn((16, 1024))]


def get_init_inputs():
    return []
