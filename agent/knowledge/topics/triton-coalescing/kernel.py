import torch
import triton
import triton.language as tl

KNOBS = {"BLOCK": [64, 128, 256]}
BLOCK = 128


# 360 pixels are a multiple of 8 and not of 16, which Triton sees only in a constexpr.
@triton.jit
def channel_softmax(x, scale, out, C: tl.constexpr, PIXELS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK: tl.constexpr):
    channel, pixel = tl.arange(0, BLOCK_C)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = (tl.program_id(1).to(tl.int64) * C + channel) * PIXELS + pixel, (channel < C) & (pixel < PIXELS)
    values = tl.load(x + at, inside, 0.0).to(tl.float32) * tl.load(scale + channel, channel < C, 0.0).to(tl.float32)
    values = tl.where(channel < C, values, -float("inf"))
    weights = tl.exp(values - tl.max(values, 0)[None, :])
    tl.store(out + at, weights / tl.sum(weights, 0)[None, :], inside)


class ModelNew(Model):
    def forward(self, x):
        x, (N, C, H, W) = x.contiguous(), x.shape
        out, grid = torch.empty_like(x), (triton.cdiv(H * W, BLOCK), N)
        channel_softmax[grid](x, self.scale, out, C, H * W, triton.next_power_of_2(C), BLOCK)
        return out
