"""Decode attention on a GPU. The kernel here needs no tensor cores: it has a block for each head and split."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false, reportPossiblyUnboundVariable=false
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launching import (
    LOWEST,
    has_tensor_cores,
    launch,
    load_fp32,
    next_power_of_2,
    overlaps,
    prefetch,
    wait_for_previous_kernel,
)
from ..norm.reference import norm_arguments
from .cuda_grouped import MOST_MEMBERS, grouped_kernel
from .cuda_heads import SIZES, embedded, masked, store_head
from .reference import AttentionSpec, checked_inputs

_MOST_SPLITS = 64
_LONG = 512
"""Under so many tokens, to join splits costs more than they save."""


class _Schedule(NamedTuple):
    kernel: Any
    blocks_across: int
    """For one sequence and split."""
    tile: int
    shortest_split: int
    enough_blocks: int
    warps: int
    stages: int = 3


@triton.jit(do_not_specialize=SIZES)
def attention_kernel(
    qkv, keys, values, new_keys, new_values, out, partials, position, mask, cos, sin,
    q_weight, q_bias, k_weight, k_bias,
    past, length, span, rope_stride, mask_stride,
    scale, q_eps, q_offset, k_eps, k_offset, SOFTCAP: tl.constexpr, Q_NORM: tl.constexpr, K_NORM: tl.constexpr,
    HEADS: tl.constexpr, QUERY: tl.constexpr, QUERY_STRIDE: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KV_STRIDE: tl.constexpr,
    ROTARY: tl.constexpr, ADJACENT: tl.constexpr, PER_PAIR: tl.constexpr,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_T: tl.constexpr,
    IS_BOOLEAN: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    PER_GROUP: tl.constexpr = HEADS // GROUPS
    GROWS: tl.constexpr = KEY >= 0 and position is None
    batch, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    group, member = head // PER_GROUP, head % PER_GROUP
    old, new = (batch * GROUPS + group) * past * SIZE, (batch * GROUPS + group) * length * SIZE
    if OVERLAPS:
        if partials is None:
            share = past * SIZE // PER_GROUP + 1
            prefetch(keys, old + member * share, share, old + past * SIZE)
            prefetch(values, old + member * share, share, old + past * SIZE)
        wait_for_previous_kernel()
    place = past
    if position is not None:
        place = tl.load(position).to(tl.int32)
    qkv += batch * WIDTH
    if cos is not None:
        cos, sin = cos + batch * rope_stride, sin + batch * rope_stride
    if mask is not None:
        mask += batch * mask_stride
    i = tl.arange(0, BLOCK)
    query = scale * embedded(qkv + QUERY + group * QUERY_STRIDE + member * SIZE, i, cos, sin, q_weight, q_bias,
                             q_eps, q_offset, Q_NORM, SIZE, ROTARY, ADJACENT, PER_PAIR)  # fmt: skip
    if KEY >= 0:
        key = embedded(qkv + KEY + group * KV_STRIDE, i, cos, sin, k_weight, k_bias, k_eps, k_offset, K_NORM,
                       SIZE, ROTARY, ADJACENT, PER_PAIR).to(qkv.dtype.element_ty)  # fmt: skip
        value = tl.load(qkv + VALUE + group * KV_STRIDE + i, i < SIZE, other=0.0)

    highest, total, mixed = tl.full([], LOWEST, tl.float32), 0.0, tl.zeros([BLOCK], tl.float32)
    start = split * span
    end = tl.minimum(start + span, length)
    while start < end:
        t = start + tl.arange(0, BLOCK_T)
        tile, is_new = t[:, None].to(tl.int64) * SIZE + i[None, :], (t == place)[:, None]
        inside = (t < end)[:, None] & (i < SIZE)[None, :]
        read = inside & ~is_new
        # Over a short context, waiting for the mask costs more than it saves.
        if IS_BOOLEAN and partials is not None and not GROWS:
            read &= (tl.load(mask + t, t < end, other=0) != 0)[:, None]
        k, v = tl.load(keys + old + tile, read, other=0.0), tl.load(values + old + tile, read, other=0.0)
        if KEY >= 0:
            # The new token comes from registers, so no head waits for the one that writes it.
            k, v = tl.where(is_new, key[None, :], k), tl.where(is_new, value[None, :], v)
            stored = inside & (member == 0)
            if not GROWS:
                stored &= is_new
            tl.store(new_keys + new + tile, k, stored)
            tl.store(new_values + new + tile, v, stored)
        scores = masked(tl.sum(k.to(tl.float32) * query[None, :], 1), mask, t, t < end, SOFTCAP, IS_BOOLEAN)
        higher = tl.maximum(highest, tl.max(scores))
        shares, fading = tl.exp(scores - higher), tl.exp(highest - higher)
        total = total * fading + tl.sum(shares)
        mixed = mixed * fading + tl.sum(shares[:, None] * v.to(tl.float32), 0)
        highest = higher
        start += BLOCK_T
    if position is not None:
        # In a full cache the token has no place. The reference raises, which would take a wait for the GPU.
        total = tl.where((place >= 0) & (place < length), total, float("nan"))
    store_head(out, partials, batch * HEADS + head, i, head < HEADS, highest, total, mixed, SIZE)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials, out, splits, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_S: tl.constexpr, OVERLAPS: tl.constexpr
):
    """Joins the splits of one head. Each has its weighted sum of values, its highest score and its sum of weights."""
    if OVERLAPS:
        wait_for_previous_kernel()
    head, split, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK)
    rows, exists = partials + (head * splits + split) * (SIZE + 2), split < splits
    highest = tl.load(rows + SIZE, exists, other=-float("inf"))
    fading = tl.exp(highest - tl.max(highest))
    total = tl.sum(fading * load_fp32(rows + SIZE + 1, exists))
    mixed = tl.sum(fading[:, None] * load_fp32(rows[:, None] + i[None, :], exists[:, None] & (i < SIZE)[None, :]), 0)
    tl.store(out + head * SIZE + i, mixed / tl.where(total == 0, 1.0, total), i < SIZE)


def attention(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    spec: AttentionSpec,
    position: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    given = checked_inputs(qkv, keys, values, spec, position, mask)
    (batch, groups, past, size), heads, length = keys.shape, spec.layout.heads, given.length
    if length > past:
        keys, values = keys.new_empty(longer := (batch, groups, length, size)), keys.new_empty(longer)
    block = max(next_power_of_2(size), 16)
    how = _schedule(qkv, heads, groups, block, length)
    splits = max(min(length // how.shortest_split, _MOST_SPLITS, how.enough_blocks // (batch * how.blocks_across)), 1)
    out, early = qkv.new_empty((*qkv.shape[:-1], heads * size)), past > 0 and overlaps(qkv.device)
    partials = qkv.new_empty((batch, heads, splits, size + 2), dtype=torch.float32) if splits > 1 else None
    q_kind, *q_weights, q_eps, q_offset = norm_arguments(spec.q_norm)
    k_kind, *k_weights, k_eps, k_offset = norm_arguments(spec.k_norm)
    launch(
        how.kernel, (batch, how.blocks_across, splits),
        (*given[:3], keys, values, out, partials, position, given.mask, given.cos, given.sin, *q_weights, *k_weights),
        (past, length, -(-length // splits), given.rope_stride, given.mask_stride),
        (spec.scale, q_eps, q_offset, k_eps, k_offset, spec.softcap, q_kind, k_kind,
         *spec.layout, *(spec.rotary[2:] if spec.rotary else (0, False, False)),
         qkv.shape[-1], groups, size, block, how.tile, mask is not None and mask.dtype == torch.bool, early),
        launch_pdl=early, num_warps=how.warps, num_stages=how.stages,
    )  # fmt: skip
    if partials is not None:
        constants = (size, block, _MOST_SPLITS, early)
        launch(merge_kernel, (batch * heads, 1, 1), (partials, out), (splits,), constants, launch_pdl=early)
    return out, keys, values


def _schedule(qkv: torch.Tensor, heads: int, groups: int, block: int, length: int) -> _Schedule:
    fits = heads // groups <= MOST_MEMBERS.value and block <= 256 and has_tensor_cores(qkv.device, qkv.dtype)
    if not fits:
        return _Schedule(attention_kernel, heads, max(16384 // block, 1), _LONG, 1024, 8)
    if length < _LONG:
        return _Schedule(grouped_kernel, groups, min(8192 // block, 64), _LONG, 1, 4)
    return _Schedule(grouped_kernel, groups, min(16384 // block, 128), 128, max(32768 // block, 256), 4, stages=2)
