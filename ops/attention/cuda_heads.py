"""What both decode kernels do to a head and to its scores."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
import triton
import triton.language as tl

from ..launching import load_fp32
from ..norm.cuda import affine

SIZES = ["past", "length", "span", "rope_stride", "mask_stride"]
"""The arguments that differ from step to step."""


@triton.jit
def embedded(
    head, i, cos, sin, weight, bias, eps, offset, NORM: tl.constexpr,
    SIZE: tl.constexpr, ROTARY: tl.constexpr, ADJACENT: tl.constexpr, PER_PAIR: tl.constexpr,
):  # fmt: skip
    """The elements `i` of one head, or of a column of heads, after the norm and the rotary embedding."""
    own = load_fp32(head + i, i < SIZE)
    mean, scale = 0.0, 1.0
    if NORM != 0:
        if NORM == 2:
            mean = tl.sum(own, -1, keep_dims=True) / SIZE
            own = tl.where(i < SIZE, own - mean, 0.0)
        scale = tl.rsqrt(tl.sum(own * own, -1, keep_dims=True) / SIZE + eps)
        own = tl.where(i < SIZE, affine(own * scale, i, i < SIZE, weight, bias, offset), 0.0)
    if cos is not None:
        if ADJACENT:
            partner, pair = i ^ 1, i // 2
        else:
            partner, pair = (i + ROTARY // 2) % ROTARY, i % (ROTARY // 2)
        turns, at = i < ROTARY, i
        if PER_PAIR:
            at = pair
        other = load_fp32(head + partner, turns)
        if NORM != 0:
            other = affine((other - mean) * scale, partner, turns, weight, bias, offset)
        rotated = own * load_fp32(cos + at, turns) + tl.where(i < partner, -other, other) * load_fp32(sin + at, turns)
        own = tl.where(turns, rotated, own)
    return own


@triton.jit
def masked(scores, mask, t, visible, SOFTCAP: tl.constexpr, IS_BOOLEAN: tl.constexpr, has_holes=True):
    """The scaled scores of the tokens `t`, as the softmax gets them. Without holes, a boolean mask is not read."""
    if SOFTCAP != 0:
        scores = SOFTCAP * tanh(scores / SOFTCAP)
    if IS_BOOLEAN:
        visible &= tl.load(mask + t, visible & has_holes, other=1) != 0
    elif mask is not None:
        scores += load_fp32(mask + t, visible)
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def tanh(x):
    """Near zero a series, since there the exponentials cancel."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def store_head(out, partials, head, i, exists, highest, total, mixed, SIZE: tl.constexpr):
    """The output of that head of the whole batch, or else what this split adds to it."""
    if partials is None:
        tl.store(out + head * SIZE + i, mixed / tl.where(total == 0, 1.0, total), exists & (i < SIZE))
    else:
        partials += (head * tl.num_programs(2) + tl.program_id(2)) * (SIZE + 2)
        tl.store(partials + i, mixed, exists & (i < SIZE))
        tl.store(partials + SIZE, highest, exists)
        tl.store(partials + SIZE + 1, total, exists)
