"""Self-attention on a GPU. It skips the keys that a mask hides. Long sequences with no mask go to torch's own."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false, reportPossiblyUnboundVariable=false
import math

import torch
import triton
import triton.language as tl

from ..launching import LOWEST, has_tensor_cores, launch, next_power_of_2, overlaps, wait_for_previous_kernel
from . import reference
from .reference import SelfAttentionSpec

_TILE = 64
"""So many queries by so many keys."""
_SHORT, _NARROW = 512, 64
"""Beyond so many tokens, or with wider heads, cuDNN is quicker unless there is a mask."""
_MOST_BLOCKS = 65535
_LOG2_E = 1.4426950408889634


@triton.jit(do_not_specialize=["length", "batch_stride", "query_stride"])
def extent_kernel(
    mask, extents, length, batch_stride, query_stride,
    TILE: tl.constexpr, ALIGNMENT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """For a tile of queries: the first key that one sees, the first that one does not, and the end of those seen."""
    if OVERLAPS:
        wait_for_previous_kernel()
    length = length // ALIGNMENT * ALIGNMENT  # Only then are the loads wide.
    queries = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), length - 1).to(tl.int64)
    rows = tl.program_id(1).to(tl.int64) * (batch_stride // ALIGNMENT) + queries * (query_stride // ALIGNMENT)
    mask += rows[:, None] * ALIGNMENT
    first, hidden = tl.full([TILE], length, tl.int32), tl.full([TILE], length, tl.int32)
    last = tl.zeros([TILE], tl.int32)
    for start in range(0, length, 128):
        keys = (start + tl.arange(0, 128))[None, :]
        visible = tl.load(mask + keys, keys < length, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(visible, keys, length), 1))
        hidden = tl.minimum(hidden, tl.min(tl.where(visible, length, keys), 1))
        last = tl.maximum(last, tl.max(tl.where(visible, keys + 1, 0), 1))
    extents += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 3
    tl.store(extents, tl.min(first))
    tl.store(extents + 1, tl.min(hidden))
    tl.store(extents + 2, tl.max(last))


@triton.jit
def attend(
    query, keys, values, mask, highest, total, mixed, first, last, scale,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Takes the keys from `first` to `last` into a running softmax."""
    i = tl.arange(0, BLOCK)[None, :]
    for start in range(first, last, TILE):
        t = start + tl.arange(0, TILE)
        tile, visible = tl.minimum(t, last - 1)[:, None].to(tl.int64) * WIDTH + i, (t < last)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + tile, i < SIZE, other=0.0)))
        if mask is not None:
            visible = tl.load(mask + t[None, :], visible, other=0) != 0
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        # Scaled first, a huge score would be fused with the subtraction, and could then exceed the rounded maximum.
        shares, fading = tl.exp2((scores - higher[:, None]) * scale), tl.exp2((highest - higher) * scale)
        total = total * fading + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(query.dtype), tl.load(values + tile, i < SIZE, other=0.0), mixed * fading[:, None])
        highest = higher
    return highest, total, mixed


@triton.jit(do_not_specialize=["length", "batch_stride", "query_stride"])
def self_attention_kernel(
    qkv, out, mask, extents, length, batch_stride, query_stride, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, QUERY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        wait_for_previous_kernel()
    head, batch, i = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    queries = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    rows = tl.minimum(queries, length - 1).to(tl.int64)
    qkv += batch * length * WIDTH + head * STRIDE
    query = tl.load(qkv + QUERY + rows * WIDTH + i, i < SIZE, other=0.0)
    first, hidden, last = 0, length, length
    if mask is not None:
        extents += (batch * tl.num_programs(0) + tl.program_id(0)) * 3
        first, hidden, last = tl.load(extents), tl.load(extents + 1), tl.load(extents + 2)
        mask += batch * batch_stride + rows * query_stride
    highest, total = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, BLOCK], tl.float32)
    # Padding at the end needs no look at the mask.
    edge = tl.where(hidden < last, tl.maximum(first, hidden // TILE * TILE), last)
    highest, total, mixed = attend(query, qkv + KEY, qkv + VALUE, None, highest, total, mixed, first, edge, scale,
                                   WIDTH, SIZE, BLOCK, TILE)  # fmt: skip
    if mask is not None:
        highest, total, mixed = attend(query, qkv + KEY, qkv + VALUE, mask, highest, total, mixed, edge, last, scale,
                                       WIDTH, SIZE, BLOCK, TILE)  # fmt: skip
    at = ((batch * length + rows) * HEADS + head) * SIZE + i
    tl.store(out + at, mixed / tl.where(total == 0, 1.0, total)[:, None], (queries < length) & (i < SIZE))


def self_attention(qkv: torch.Tensor, spec: SelfAttentionSpec, mask: torch.Tensor | None = None) -> torch.Tensor:
    if not _suits(qkv, spec, mask):
        return reference.self_attention(qkv, spec, mask)
    (batch, length, width), early = qkv.shape, overlaps(qkv.device)
    out, tiles = qkv.new_empty((batch, length, spec.heads * spec.size)), -(-length // _TILE)
    extents, numbers = None, (length, 0, 0)
    if mask is not None:
        mask = mask.expand(batch, 1, length, length)
        extents, numbers = qkv.new_empty((batch, tiles, 3), dtype=torch.int32), (length, *mask.stride()[::2])
        launch(
            extent_kernel, (tiles, batch, 1), (mask, extents), numbers,
            (_TILE, 1 if math.gcd(*numbers) % 8 else 8, early), launch_pdl=early, num_warps=8,
        )  # fmt: skip
    launch(
        self_attention_kernel, (tiles, spec.heads, batch), (qkv.contiguous(), out, mask, extents), numbers,
        (spec.scale * _LOG2_E, *spec[:6], width, max(next_power_of_2(spec.size), 16), _TILE, early),
        launch_pdl=early, num_stages=3 if spec.size <= _NARROW else 2,
    )  # fmt: skip
    return out


def _suits(qkv: torch.Tensor, spec: SelfAttentionSpec, mask: torch.Tensor | None) -> bool:
    batch, length, width = qkv.shape
    if spec.is_causal or spec.size > 128 or spec.scale <= 0 or not has_tensor_cores(qkv.device, qkv.dtype):
        return False
    if not (0 < batch <= _MOST_BLOCKS and 0 < length < 2**15 and width == 3 * spec.heads * spec.size):
        return False
    if mask is None:
        return length <= _SHORT and spec.size <= _NARROW
    is_shared = mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[3] == length and mask.stride(0) < 2**31
    return mask.dtype == torch.bool and is_shared and (mask.stride(3) == 1 or length == 1)
