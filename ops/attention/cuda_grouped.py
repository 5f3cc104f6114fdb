"""Decode attention on tensor cores: one block reads a split of one key head, for all the query heads that share it."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false, reportPossiblyUnboundVariable=false, reportGeneralTypeIssues=false
import triton
import triton.language as tl

from ..launching import LOWEST, prefetch, wait_for_previous_kernel
from .cuda_heads import SIZES, embedded, masked, store_head

MOST_MEMBERS = tl.constexpr(16)
"""Of a group. It is also the fewest rows that tensor cores take."""
PIECE = tl.constexpr(512)


@triton.jit
def mask_piece(mask, start, end):
    t = start + tl.arange(0, PIECE)
    return tl.load(mask + t, t < end, other=0)


@triton.jit
def widest(low, high, count, other_low, other_high, other_count):
    return tl.minimum(low, other_low), tl.maximum(high, other_high), count + other_count


@triton.jit
def visible_part(mask, first_piece, first, end):
    """Without the hidden tokens at either side, such as the unfilled part of a static cache.

    Also whether any between them are hidden.
    """
    t, visible = first + tl.arange(0, PIECE), first_piece != 0
    low, high, count = tl.where(visible, t, end), tl.where(visible, t + 1, first), visible.to(tl.int32)
    for start in range(first + PIECE, end, PIECE):
        t, visible = start + tl.arange(0, PIECE), mask_piece(mask, start, end) != 0
        low, high, count = widest(low, high, count, tl.where(visible, t, end), tl.where(visible, t + 1, 0), visible)
    lowest, last, shown = tl.reduce((low, high, count), 0, widest)
    return lowest, last, shown < last - lowest


@triton.jit(do_not_specialize=SIZES)
def grouped_kernel(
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
    batch, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    old, new = (batch * GROUPS + group) * past * SIZE, (batch * GROUPS + group) * length * SIZE
    first = tl.program_id(2) * span
    end = tl.minimum(first + span, length)
    if OVERLAPS:
        if partials is None:  # A short context arrives while the query is made. A long one only loses by this.
            for at in tl.static_range(0, 16384, 8192):
                if at < past * SIZE:
                    prefetch(keys, old + at, past * SIZE - at, old + past * SIZE)
                    prefetch(values, old + at, past * SIZE - at, old + past * SIZE)
        wait_for_previous_kernel()
    place = past
    if position is not None:
        place = tl.load(position).to(tl.int32)
    qkv += batch * WIDTH
    if cos is not None:
        cos, sin = cos + batch * rope_stride, sin + batch * rope_stride
    if mask is not None:
        mask += batch * mask_stride
    if IS_BOOLEAN and not GROWS:  # It arrives while the query is made.
        first_piece = mask_piece(mask, first, end)
    member, i = tl.arange(0, MOST_MEMBERS)[:, None], tl.arange(0, BLOCK)[None, :]
    query = embedded(qkv + QUERY + group * QUERY_STRIDE + tl.minimum(member, PER_GROUP - 1) * SIZE, i, cos, sin,
                     q_weight, q_bias, q_eps, q_offset, Q_NORM, SIZE, ROTARY, ADJACENT, PER_PAIR)  # fmt: skip
    highest, total = tl.full([MOST_MEMBERS, 1], LOWEST, tl.float32), tl.zeros([MOST_MEMBERS, 1], tl.float32)
    mixed = tl.zeros([MOST_MEMBERS, BLOCK], tl.float32)
    if KEY >= 0:  # noqa: SIM102 (only this test is settled when the kernel is compiled)
        # The new token starts the softmax of its split, so the loop can stream the cache straight to the cores.
        if (first <= place) & (place < end):
            key = embedded(qkv + KEY + group * KV_STRIDE, i, cos, sin, k_weight, k_bias, k_eps, k_offset, K_NORM,
                           SIZE, ROTARY, ADJACENT, PER_PAIR).to(qkv.dtype.element_ty)  # fmt: skip
            value = tl.load(qkv + VALUE + group * KV_STRIDE + i, i < SIZE, other=0.0)
            tl.store(new_keys + new + place.to(tl.int64) * SIZE + i, key, i < SIZE)
            tl.store(new_values + new + place.to(tl.int64) * SIZE + i, value, i < SIZE)
            score = tl.sum(query * key.to(tl.float32), 1, keep_dims=True) * scale
            score = masked(score, mask, place, place < end, SOFTCAP, IS_BOOLEAN)
            highest = tl.maximum(highest, score)
            # A subtraction would be fused with the scaling, and leave a huge score's rounding error in the exponent.
            total = tl.where(score == highest, 1.0, tl.exp(score - highest))
            mixed = total * value.to(tl.float32)
    has_holes = True
    if IS_BOOLEAN and not GROWS:
        first, end, has_holes = visible_part(mask, first_piece, first, end)
    narrow = query.to(qkv.dtype.element_ty)
    for start in range(first, end, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        tile, is_old = t[:, None].to(tl.int64) * SIZE + i, (t < end) & (t != place)
        read = is_old[:, None] & (i < SIZE)
        k, v = tl.load(keys + old + tile, read, other=0.0), tl.load(values + old + tile, read, other=0.0)
        if GROWS:
            tl.store(new_keys + new + tile, k, read)
            tl.store(new_values + new + tile, v, read)
        scores = tl.dot(narrow, tl.trans(k)) * scale
        scores = masked(scores, mask, t[None, :], is_old[None, :], SOFTCAP, IS_BOOLEAN, has_holes)
        higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        shares, fading = tl.exp(scores - higher), tl.exp(highest - higher)
        total = total * fading + tl.sum(shares, 1, keep_dims=True)
        mixed = tl.dot(shares.to(v.dtype), v, mixed * fading)
        highest = higher
    if position is not None:
        total = tl.where((place >= 0) & (place < length), total, float("nan"))
    head = batch * HEADS + group * PER_GROUP + member
    store_head(out, partials, head, i, member < PER_GROUP, highest, total, mixed, SIZE)
