"""Modules that tests capture, and then use in every way that a kernel was not verified for."""

import torch
from torch import nn

GAIN = 1.0


def activation(x):
    return x.tanh()


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self._limit, self.shifts = 100.0, [0.0]

    def clipped(self, x):
        return x.clamp(max=self._limit)

    def forward(self, x):
        return self.down(self.clipped(activation(self.up(x)))) * GAIN + self.shifts[0]


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(16, 16), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.linear(x))


class Cache:
    def __init__(self, device="cpu"):
        self.total = torch.randn(16, device=device)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))

    def forward(self, x, cache):
        cache.total += (x * self.weight).sum(0)
        return x * 2


class Timed(nn.Module):
    def forward(self, x, step):
        return x * (step + 1)


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x.relu()
        return x * 2
