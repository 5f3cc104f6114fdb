"""A denoiser in plain torch that draws noise itself, and takes a number that varies."""

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())

    def forward(self, x, noise):
        return x - 0.1 * self.block(x) + noise * torch.randn_like(x)


def get_model():
    return Denoiser().eval()


def run(model):
    x = torch.randn(4, 9, 16, device=model.block[0].weight.device)
    for noise in torch.rand(4).tolist():
        x = model(x, noise)
    return x
