"""Windowed attention over packed sequences of 0 to 70 tokens, in fp32 and fp16."""

import torch
import torch.nn as nn


class Model(nn.Module):
    """Each token attends to those of its own sequence that are at most `window` places before or after it."""

    def __init__(self, window, max_length):
        super().__init__()
        self.window = window
        self.max_length = max_length

    def forward(self, q, k, v, offsets):
        """q, k and v are [tokens, heads, head_dim]. Sequence s holds the tokens offsets[s] to offsets[s + 1] - 1."""
        tokens, heads, head_dim = q.shape
        token = torch.arange(tokens, device=q.device)
        sequence = torch.searchsorted(offsets, token, right=True) - 1
        place = token - offsets[sequence]

        def padded(x):
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            batch = x.new_zeros(offsets.shape[0] - 1, self.max_length, heads, head_dim)
            batch[sequence, place] = x
            return batch.transpose(1, 2)

        places = torch.arange(self.max_length, device=q.device)
        distance = (places[:, None] - places).abs()
        present = places < offsets.diff()[:, None, None]
        # Padding attends to itself, so that no row of the softmax is empty.
        visible = ((distance <= self.window) & present) | (distance == 0)
        scores = padded(q) @ padded(k).transpose(-1, -2) * head_dim**-0.5
        weights = scores.masked_fill(~visible[:, None], float("-inf")).softmax(dim=-1)
        return (weights @ padded(v)).transpose(1, 2)[sequence, place].to(q.dtype)


heads = 8
head_dim = 64
window = 16
max_length = 70

SHAPES = [{"precision": "fp32"}, {"precision": "fp16"}]
TOLERANCES = {"fp32": {"atol": 1e-4}, "fp16": {"atol": 2e-2}}
RANDOM_ROUNDS = 16


def random_shape(rng):
    # Drawing the longest length first spreads the rounds over tiny, middling and full batches.
    longest = rng.choice([2, max_length // 4, max_length // 2, max_length, max_length])
    lengths = [
        rng.choice([0, 1, longest]) if rng.random() < 0.25 else rng.randint(0, longest)
        for _ in range(rng.randint(1, 12))
    ]
    return {"precision": rng.choice(["fp32", "fp16"]), "lengths": lengths}


def get_inputs(precision="fp32", lengths=None):
    """By default there is one sequence of every length. Their order is random."""
    lengths = list(range(max_length + 1)) if lengths is None else lengths
    dtype = {"fp32": torch.float32, "fp16": torch.float16}[precision]
    q, k, v = (torch.randn(sum(lengths), heads, head_dim).to(dtype) for _ in range(3))
    ends = torch.tensor(lengths)[torch.randperm(len(lengths))].cumsum(0)
    return [q, k, v, torch.cat([ends.new_zeros(1), ends])]


def get_init_inputs():
    return [window, max_length]
