"""A scaled linear layer, with a great deal of work that changes nothing."""

import torch


class Model(torch.nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.scale = scale

    def forward(self, x):
        for _ in range(detours):
            x = -(-x)  # noqa: B002
        return self.linear(x) * self.scale


width = 16
detours = 1000


def get_inputs():
    return [torch.randn(8, width)]


def get_init_inputs():
    return [width, 2.0]
