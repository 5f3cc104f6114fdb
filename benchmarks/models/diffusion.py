"""A diffusion transformer in plain torch, with names of its own: eight guided steps of a sampler that draws noise."""

import torch
import torch.nn as nn
import torch.nn.functional as F

WIDTH, HEADS, DEPTH, PATCHES, CHANNELS = 768, 12, 12, 256, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.steer, self.qkv, self.out = (
            nn.Linear(WIDTH, 6 * WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, condition):
        shift, scale, gate, shift2, scale2, gate2 = self.steer(F.silu(condition))[:, None].chunk(6, -1)
        q, k, v = (
            self.qkv(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)
            .unflatten(-1, (3, HEADS, -1))
            .permute(2, 0, 3, 1, 4)
        )
        x = x + gate * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = self.widen(F.layer_norm(x, (WIDTH,)) * (1 + scale2) + shift2)
        return x + gate2 * self.narrow(F.gelu(hidden, approximate="tanh"))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(CHANNELS, WIDTH), nn.Linear(WIDTH, CHANNELS)
        self.place = nn.Parameter(torch.randn(PATCHES, WIDTH) * 0.1)
        self.steps, self.labels = nn.Embedding(8, WIDTH), nn.Embedding(1001, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, x, step, label):
        x, condition = self.embed(x) + self.place, self.steps(step) + self.labels(label)
        for block in self.blocks:
            x = block(x, condition)
        return self.head(F.layer_norm(x, (WIDTH,)))


def get_model():
    return Denoiser().to(torch.bfloat16).eval()


def run(model):
    device = model.place.device
    x = torch.randn(4, PATCHES, CHANNELS, device=device)
    labels = torch.cat([torch.randint(1000, (4,), device=device), torch.full((4,), 1000, device=device)])
    for step in range(8):
        wanted, free = model(x.repeat(2, 1, 1).bfloat16(), torch.full_like(labels, step), labels).float().chunk(2)
        x = x - 0.1 * (free + 3 * (wanted - free)) + 0.05 * torch.randn_like(x)
    return x
