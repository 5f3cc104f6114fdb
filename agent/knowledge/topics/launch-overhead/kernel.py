import torch
import triton
import triton.language as tl

KNOBS = {"BLOCK": [512, 1024, 2048]}
BLOCK = 1024


@triton.jit
def fused(x, skip, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    tl.store(out + at, tl.sigmoid(value * 1.702) * value + tl.load(skip + at, at < count), at < count)


class ModelNew(Model):
    def forward(self, x, skip):
        x, skip = x.contiguous(), skip.contiguous()
        out = torch.empty_like(x)
        fused[(triton.cdiv(x.numel(), BLOCK),)](x, skip, out, x.numel(), BLOCK)
        return out
