"""Attention straight on the packed tokens. The window is narrow, so one tile of keys serves a tile of queries."""

import torch
import torch.nn as nn
import triton
import triton.language as tl

KNOBS = {"QUERIES": [16, 32], "WARPS": [2, 4]}
QUERIES = 32
WARPS = 4


@triton.jit
def attend_kernel(
    q, k, v, offsets, out, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    first = start + tl.program_id(2) * QUERIES
    if first < end:
        query, key = first + tl.arange(0, QUERIES), first - WINDOW + tl.arange(0, KEYS)
        present = (key >= start) & (key < end)
        channel = tl.program_id(1) * DIM + tl.arange(0, DIM)[None, :]
        at_query, at_key = query[:, None] * (HEADS * DIM) + channel, key[:, None] * (HEADS * DIM) + channel
        queries = tl.load(q + at_query, (query < end)[:, None], other=0.0)
        keys = tl.load(k + at_key, present[:, None], other=0.0)
        values = tl.load(v + at_key, present[:, None], other=0.0)

        # Three TF32 products give nearly the accuracy of fp32. For fp16 the setting has no effect.
        scores = tl.dot(queries, tl.trans(keys), input_precision="tf32x3") * scale
        visible = present[None, :] & (tl.abs(query[:, None] - key[None, :]) <= WINDOW)
        scores = tl.where(visible, scores, -1e30)
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        mixed = tl.dot(weights.to(values.dtype), values, input_precision="tf32x3") / tl.sum(weights, 1)[:, None]
        tl.store(out + at_query, mixed.to(values.dtype), (query < end)[:, None])


class ModelNew(nn.Module):
    def __init__(self, window, max_length):
        super().__init__()
        self.window = window
        self.tiles = triton.cdiv(max_length, QUERIES)
        self.keys = triton.next_power_of_2(QUERIES + 2 * window)

    def forward(self, q, k, v, offsets):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        tokens, heads, dim = q.shape
        out = torch.empty_like(q)
        if tokens:
            attend_kernel[(offsets.shape[0] - 1, heads, self.tiles)](
                q, k, v, offsets, out, dim**-0.5, heads, dim, self.window, QUERIES, self.keys, num_warps=WARPS
            )
        return out
