"""Top-p sampling with no sort.

torch.multinomial holds a race: the token with the largest probability / exponential noise wins. So run that race
over all tokens. If the winner is outside the nucleus, so is every token no likelier than it: drop those and run the
race again, on the same noise. One round is enough with probability p.
"""

import kernelloop_rng as rng
import torch
import torch.nn as nn
import triton
import triton.language as tl

KNOBS = {"WARPS": [8, 16, 32]}
WARPS = 16


@triton.jit
def sample_kernel(logits, tokens, vocabulary, top_p, temperature, noise, BLOCK: tl.constexpr):
    token = tl.arange(0, BLOCK)
    element = tl.program_id(0) * vocabulary + token
    scaled = tl.load(logits + element, token < vocabulary, other=float("-inf")) / temperature
    weight = tl.exp(scaled - tl.max(scaled))
    nucleus_weight = top_p * tl.sum(weight)
    pace = weight / rng.exponential(noise, element)

    winner = tl.argmax(pace, 0)
    its_weight = tl.sum(tl.where(token == winner, weight, 0.0))
    while tl.sum(tl.where(weight > its_weight, weight, 0.0)) > nucleus_weight:
        winner = tl.argmax(tl.where(weight > its_weight, pace, -1.0), 0)
        its_weight = tl.sum(tl.where(token == winner, weight, 0.0))
    tl.store(tokens + tl.program_id(0), winner)


class ModelNew(nn.Module):
    def __init__(self, top_p, temperature):
        super().__init__()
        self.top_p = top_p
        self.temperature = temperature

    def forward(self, logits):
        rows, vocabulary = logits.shape
        tokens = torch.empty(rows, dtype=torch.int64, device=logits.device)
        noise = rng.reserve_draws(rows * vocabulary)
        block = triton.next_power_of_2(vocabulary)
        sample_kernel[(rows,)](
            logits.contiguous(), tokens, vocabulary, self.top_p, self.temperature, noise, block, num_warps=WARPS
        )
        return tokens
