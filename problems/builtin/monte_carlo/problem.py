"""Monte Carlo paths of geometric Brownian motion, giving each path's average and highest price."""

import math

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, steps, rate, years):
        super().__init__()
        self.steps = steps
        self.rate = rate
        self.dt = years / steps

    def forward(self, spot, volatility):
        drift = (self.rate - 0.5 * volatility * volatility) * self.dt
        spread = volatility * math.sqrt(self.dt)
        price, highest, total = spot, spot, torch.zeros_like(spot)
        for _ in range(self.steps):
            price = price * torch.exp(drift + spread * torch.randn_like(spot))
            highest = torch.maximum(highest, price)
            total = total + price
        return total / self.steps, highest


paths = 65536
steps = 32


def get_inputs():
    return [50.0 + 100.0 * torch.rand(paths), 0.1 + 0.4 * torch.rand(paths)]


def get_init_inputs():
    return [steps, 0.03, 1.0]
