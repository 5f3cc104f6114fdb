"""Sequences of different lengths, in one nested tensor."""

import torch
from torch import nn


def get_model():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32)).eval()


def run(model):
    return model(torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)).values()
