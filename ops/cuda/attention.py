"""Attention for one new token, with rotary embedding and the write to the cache."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
from typing import Any

import torch
import triton
import triton.language as tl

from .launching import launch, load_fp32, overlaps, prefetch, take_turn


@triton.jit
def rotated(head, norm, cos, sin, eps, offset, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    partner, inside = (i + SIZE // 2) % SIZE, i < SIZE
    own, other = load_fp32(head + i, inside), load_fp32(head + partner, inside)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own) / SIZE + eps)
        own *= scale * (load_fp32(norm + i, inside) + offset)
        other *= scale * (load_fp32(norm + partner, inside) + offset)
    return own * load_fp32(cos + i, inside) + tl.where(i < SIZE // 2, -other, other) * load_fp32(sin + i, inside)


@triton.jit(do_not_specialize=["past", "rope_stride", "mask_stride"])
def attend_kernel(
    qkv, cos, sin, keys, values, new_keys, new_values, out, position, mask, q_norm, k_norm,
    eps, offset, scale, past, rope_stride, mask_stride,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    IS_BOOLEAN: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    batch, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, writes = head // (HEADS // GROUPS), head % (HEADS // GROUPS) == 0
    if OVERLAPS:
        first, share = (batch * GROUPS + group) * past * SIZE, past * SIZE // (HEADS // GROUPS) + 1
        prefetch(keys, first + head % (HEADS // GROUPS) * share, share, first + past * SIZE)
        prefetch(values, first + head % (HEADS // GROUPS) * share, share, first + past * SIZE)
        take_turn()
    if position is not None:
        place, length = tl.load(position).to(tl.int32), past
    else:
        place, length = past, past + 1
    qkv += batch * (HEADS + 2 * GROUPS) * SIZE
    cos, sin = cos + batch * rope_stride, sin + batch * rope_stride
    i = tl.arange(0, BLOCK)
    query = rotated(qkv + head * SIZE, q_norm, cos, sin, eps, offset, SIZE, BLOCK) * scale
    key = rotated(qkv + (HEADS + group) * SIZE, k_norm, cos, sin, eps, offset, SIZE, BLOCK).to(qkv.dtype.element_ty)
    value = tl.load(qkv + (HEADS + GROUPS + group) * SIZE + i, i < SIZE, other=0.0)
    old, new = (batch * GROUPS + group) * past * SIZE, (batch * GROUPS + group) * length * SIZE

    highest, total, mixed = -3.4e38, 0.0, tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < length:
        t = start + tl.arange(0, STEP)
        tile, is_new = t[:, None] * SIZE + i[None, :], (t == place)[:, None]
        inside = (t < length)[:, None] & (i < SIZE)[None, :]
        # The new token comes from registers, so no head waits for the one that writes it.
        k = tl.where(is_new, key[None, :], tl.load(keys + old + tile, inside & ~is_new, other=0.0))
        v = tl.where(is_new, value[None, :], tl.load(values + old + tile, inside & ~is_new, other=0.0))
        stored = inside & writes
        if position is not None:
            stored &= is_new
        tl.store(new_keys + new + tile, k, stored)
        tl.store(new_values + new + tile, v, stored)
        scores, counts = tl.sum(k.to(tl.float32) * query[None, :], 1), t < length
        if mask is not None:
            if IS_BOOLEAN:
                counts &= tl.load(mask + batch * mask_stride + t, counts, other=0) != 0
            else:
                scores += load_fp32(mask + batch * mask_stride + t, counts)
        scores = tl.where(counts, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores))
        shares, fading = tl.exp(scores - higher), tl.exp(highest - higher)
        total = total * fading + tl.sum(shares)
        mixed = mixed * fading + tl.sum(shares[:, None] * v.to(tl.float32), 0)
        highest = higher
        start += STEP
    # In a full cache the token has no place. The reference raises, which would take a wait for the GPU.
    divisor = tl.where(place < length, tl.where(total == 0, 1.0, total), float("nan"))
    tl.store(out + (batch * HEADS + head) * SIZE + i, mixed / divisor, i < SIZE)


def attend(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, keys: torch.Tensor, values: torch.Tensor,
    position: Any, mask: Any, q_norm: Any, k_norm: Any, eps: float, offset: float, scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    """One new token. With a `position` the cache is written there. Without one, longer copies of it are returned."""
    batch, groups, past, size = keys.shape
    heads, block = qkv.shape[-1] // size - 2 * groups, 1 << (size - 1).bit_length()
    new_keys, new_values = keys, values
    if position is None:
        new_keys, new_values = keys.new_empty(longer := (batch, groups, past + 1, size)), keys.new_empty(longer)
    out, early = qkv.new_empty((batch, 1, heads * size)), past > 0 and overlaps(qkv.device)
    mask_stride = mask.shape[-1] if mask is not None and mask.shape[0] > 1 else 0
    launch(
        attend_kernel, (batch, heads, 1),
        (qkv, cos, sin, keys, values, new_keys, new_values, out, position, mask, q_norm, k_norm),
        (eps, offset, scale, past, size if cos.shape[0] > 1 else 0, mask_stride),
        (heads, groups, size, block, 16384 // block, mask is not None and mask.dtype == torch.bool, early),
        launch_pdl=early, num_warps=8,
    )  # fmt: skip
    return out, new_keys, new_values
