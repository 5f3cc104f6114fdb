"""Bags of embeddings with sparse gradients."""

import torch
from torch import nn


def get_model():
    model = nn.Sequential(nn.EmbeddingBag(20, 16, sparse=True), nn.ReLU(), nn.Linear(16, 1))
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model


@torch.enable_grad()
def run(model):
    model.optimizer.zero_grad()
    (loss := (model(torch.randint(20, (8, 3))) - torch.rand(8, 1)).square().mean()).backward()
    model.optimizer.step()
    return loss.detach()
