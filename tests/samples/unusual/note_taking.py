"""A model that keeps a count and its last attention on itself, for plots."""

import torch
from torch import nn


class Noting(nn.Linear):
    def forward(self, x):
        self.attention = (super().forward(x) @ x.T).softmax(-1)
        self.tokens = [len(x)]
        return self.attention @ x


def get_model():
    return nn.Sequential(Noting(8, 8), nn.Tanh()).eval()


def run(model):
    return [model(torch.randn(length, 8)) for length in torch.randint(2, 99, (6,)).tolist()]
