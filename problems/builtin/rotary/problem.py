"""Rotary position embedding of queries and keys, at a given position for each token."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, head_dim, max_position):
        super().__init__()
        frequencies = 10000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.arange(max_position)[:, None] * frequencies
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, q, k, positions):
        cos, sin = self.cos[positions, None], self.sin[positions, None]

        def rotate(x):
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        return rotate(q), rotate(k)


tokens = 2048
query_heads = 16
key_heads = 4
head_dim = 128
max_position = 4096


def get_inputs():
    q, k = torch.randn(tokens, query_heads, head_dim), torch.randn(tokens, key_heads, head_dim)
    return [q, k, torch.randint(max_position, (tokens,))]


def get_init_inputs():
    return [head_dim, max_position]
