"""A GAN: two optimizers, a network that is called twice before a backward pass, and spectral norm."""

import torch
import torch.nn.functional as F
from torch import nn


def get_model():
    maker = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 16)), nn.SiLU(), nn.Linear(16, 1))
    model = nn.ModuleList([maker, critic])
    model.optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in model]
    return model


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@torch.enable_grad()
def run(model):
    critic, fake = model[1], model[0](torch.randn(16, 4))
    loss = F.softplus(-critic(torch.randn(16, 8))).mean() + F.softplus(critic(fake.detach())).mean()
    return step(model.optimizers[1], loss), step(model.optimizers[0], F.softplus(-critic(fake)).mean())
