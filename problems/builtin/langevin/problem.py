"""One overdamped Langevin step for rings of coupled particles, each in a double well."""

import math

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, step, coupling, temperature):
        super().__init__()
        self.step = step
        self.coupling = coupling
        self.temperature = temperature

    def forward(self, x):
        well = 4.0 * x * (x * x - 1.0)
        springs = self.coupling * (2.0 * x - x.roll(1, dims=1) - x.roll(-1, dims=1))
        return x - self.step * (well + springs) + math.sqrt(2.0 * self.step * self.temperature) * torch.randn_like(x)


rings = 2048
particles = 1024


def get_inputs():
    return [torch.randn(rings, particles)]


def get_init_inputs():
    return [0.01, 0.5, 1.0]
