"""Top-p sampling: one token for each row, from the fewest likeliest tokens that hold a share p of the probability."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, top_p, temperature):
        super().__init__()
        self.top_p = top_p
        self.temperature = temperature

    def forward(self, logits):
        probabilities = torch.softmax(logits / self.temperature, dim=-1)
        ranked = probabilities.sort(dim=-1, descending=True).values
        likelier = ranked.cumsum(dim=-1) - ranked
        # A threshold keeps tied tokens together, so the result does not depend on how the sort orders them.
        least_kept = ranked.masked_fill(likelier >= self.top_p, 1.0).amin(dim=-1, keepdim=True)
        nucleus = probabilities.masked_fill(probabilities < least_kept, 0.0)
        return torch.multinomial(nucleus, 1).squeeze(-1)


batch_size = 128
vocabulary = 8192


def get_inputs():
    return [2.0 * torch.randn(batch_size, vocabulary)]


def get_init_inputs():
    return [0.9, 0.8]
