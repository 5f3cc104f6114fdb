"""Force, step and noise in one Triton kernel, which draws torch's own random stream."""

import math

import kernelloop_rng as rng
import torch
import torch.nn as nn
import triton
import triton.language as tl

KNOBS = {"BLOCK": [256, 512, 1024], "WARPS": [4, 8]}
BLOCK = 512
WARPS = 4


@triton.jit
def step_kernel(x, out, numel, step, coupling, spread, noise, PARTICLES: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, place = i < numel, i % PARTICLES
    here = tl.load(x + i, inside)
    left = tl.load(x + tl.where(place == 0, i + PARTICLES - 1, i - 1), inside)
    right = tl.load(x + tl.where(place == PARTICLES - 1, i - PARTICLES + 1, i + 1), inside)
    force = 4.0 * here * (here * here - 1.0) + coupling * (2.0 * here - left - right)
    tl.store(out + i, here - step * force + spread * rng.randn(noise, i), inside)


class ModelNew(nn.Module):
    def __init__(self, step, coupling, temperature):
        super().__init__()
        self.constants = (step, coupling, math.sqrt(2.0 * step * temperature))

    def forward(self, x):
        x = x.contiguous()
        out, numel = torch.empty_like(x), x.numel()
        noise = rng.reserve_draws(numel)
        step_kernel[(triton.cdiv(numel, BLOCK),)](
            x, out, numel, *self.constants, noise, x.shape[1], BLOCK, num_warps=WARPS
        )
        return out
