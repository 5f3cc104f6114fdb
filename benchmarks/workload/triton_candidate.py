import torch
import triton
import triton.language as tl

SCALE = 2.0


@triton.jit
def silu_VARIANT(x, out, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n) * scale
    tl.store(out + i, v * tl.sigmoid(v), mask=i < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        silu_VARIANT[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), SCALE, BLOCK=1024)
        return out
