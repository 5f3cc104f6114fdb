"""The caller puts a checkpoint around the whole model, which is an FX graph."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def get_model():
    return torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8)))


@torch.enable_grad()
def run(model):
    model.zero_grad()
    (loss := checkpoint(model, model(torch.randn(16, 8)), use_reentrant=False).square().mean()).backward()
    return loss.detach()
