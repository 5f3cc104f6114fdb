import torch
from torch import nn

from ..activations import squared_relu


class Mixer(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.norm = nn.LayerNorm(width)
        self.drop = nn.Dropout(0.5)
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x, tokens, *, mask=None, scale=1.0):
        y = self.drop(squared_relu(self.norm(x + self.embed(tokens))) * self.gain * scale + x)
        return y if mask is None else y.masked_fill(~mask[..., None], 0.0)
