"""A physics-informed network. Its loss holds first and second derivatives by its input."""

import torch
from torch import nn


def get_model():
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))


@torch.enable_grad()
def run(model):
    model.zero_grad()
    heat = model(points := torch.rand(32, 2, requires_grad=True))
    (first,) = torch.autograd.grad(heat.sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
    (loss := (first[:, 1] - second[:, 0]).square().mean() + heat.square().mean()).backward()
    return loss.detach()
