"""Convolutions on a GPU, with the channels last: an implicit matrix product that applies all that follows it.

The norm is applied to the sums and not folded into the weights, so no copy of those can go stale. For thin or grouped
layers cuDNN convolves, and one pass does the rest.
"""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false, reportPossiblyUnboundVariable=false
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ..activations import ACTIVATION_NUMBERS
from ..launching import activate, has_tensor_cores, launch, load_fp32, overlaps, wait_for_previous_kernel
from . import reference
from .reference import BatchNorm, Geometry


class _Tile(NamedTuple):
    pixels: int
    features: int
    depth: int
    stages: int


_WIDE, _TALL = _Tile(64, 128, 64, 3), _Tile(128, 64, 64, 3)
_SMALLER = (_Tile(64, 64, 64, 4), _Tile(64, 32, 64, 5), _Tile(16, 32, 128, 5))
_ENOUGH_BLOCKS = 96
_NUMBERS = ["pixels", "height", "width", "out_height", "out_width", "channel_groups", "feature_groups"]


@triton.jit
def output_tile(m, n, pixels, features, residual):
    """Its places, which of them exist, and the residual there."""
    at, inside = m.to(tl.int64)[:, None] * features + n[None, :], (m < pixels)[:, None] & (n < features)[None, :]
    return at, inside, 0.0 if residual is None else tl.load(residual + at, inside)


@triton.jit
def with_bias_and_norm(sums, n, features, bias, mean, variance, scale, shift, eps):
    factor, offset = tl.full(n.shape, 1.0, tl.float32), tl.zeros(n.shape, tl.float32)
    if bias is not None:
        offset += load_fp32(bias + n, n < features)
    if mean is not None:
        factor = tl.rsqrt(load_fp32(variance + n, n < features) + eps)
        if scale is not None:
            factor *= load_fp32(scale + n, n < features)
        offset = (offset - load_fp32(mean + n, n < features)) * factor
        if shift is not None:
            offset += load_fp32(shift + n, n < features)
    return sums * factor[None, :] + offset[None, :]


@triton.jit(do_not_specialize=_NUMBERS)
def convolution_kernel(
    x, weight, out, bias, mean, variance, scale, shift, residual,
    pixels, height, width, out_height, out_width, channel_groups, feature_groups, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE_Y: tl.constexpr, STRIDE_X: tl.constexpr,
    PAD_Y: tl.constexpr, PAD_X: tl.constexpr, DILATION_Y: tl.constexpr, DILATION_X: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    # In groups, so that the compiler knows the alignment, and one kernel serves layers of all widths.
    channels, features = channel_groups * BLOCK_K, feature_groups * 8
    across = tl.cdiv(features, BLOCK_N)
    m = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    n, k = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    pixel = tl.minimum(m, pixels - 1)
    if ROWS * COLUMNS * STRIDE_Y * STRIDE_X + PAD_Y + PAD_X > 1:
        line = pixel // out_width
        top, left = line % out_height * STRIDE_Y - PAD_Y, pixel % out_width * STRIDE_X - PAD_X
        pixel = ((line // out_height).to(tl.int64) * height + top) * width + left
    x += (pixel.to(tl.int64) * channels)[:, None] + k[None, :]
    weight += tl.minimum(n, features - 1).to(tl.int64)[None, :] * (ROWS * COLUMNS * channels) + k[:, None]
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if OVERLAPS:
        wait_for_previous_kernel()
    # A layer of few channels would mostly wait for the residual, if that were loaded after the products.
    places, is_output, added = output_tile(m, n, pixels, features, residual)
    for step in range(ROWS * COLUMNS * channel_groups):
        tap, part = step % (ROWS * COLUMNS), step // (ROWS * COLUMNS) * BLOCK_K
        down, right = tap // COLUMNS * DILATION_Y, tap % COLUMNS * DILATION_X
        at = x + ((down * width + right) * channels + part)
        if PAD_Y + PAD_X > 0:
            inside = (top + down >= 0) & (top + down < height) & (left + right >= 0) & (left + right < width)
            patch = tl.load(at, inside[:, None], other=0.0)
        else:
            patch = tl.load(at)
        sums = tl.dot(patch, tl.load(weight + (tap * channels + part)), sums)
    sums = with_bias_and_norm(sums, n, features, bias, mean, variance, scale, shift, eps)
    tl.store(out + places, activate(sums + added, ACTIVATION), is_output)


@triton.jit(do_not_specialize=["pixels", "feature_groups"])
def finish_kernel(
    out, bias, mean, variance, scale, shift, residual, pixels, feature_groups, eps,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        wait_for_previous_kernel()
    m, n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    features = feature_groups * 8
    at, inside, added = output_tile(m, n, pixels, features, residual)
    sums = with_bias_and_norm(load_fp32(out + at, inside), n, features, bias, mean, variance, scale, shift, eps)
    tl.store(out + at, activate(sums + added, ACTIVATION), inside)


def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Geometry,
    norm: BatchNorm | None = None,
    residual: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    (batch, channels, *area), (features, _, *window) = x.shape, weight.shape
    sides = zip(area, window, *geometry[:3], strict=True)
    height, width = ((side + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for side, taps, stride, pad, gap in sides)
    shape, vectors = (batch, features, height, width), (bias, *(norm[:4] if norm else [None] * 4))
    if not _suits(x, shape, vectors, residual):
        return reference.convolution(x, weight, bias, geometry, norm, residual, activation)
    after = (*vectors, None if residual is None else residual.contiguous(memory_format=torch.channels_last))
    pixels, eps, early = batch * height * width, norm.eps if norm else 0.0, overlaps(x.device)
    if weight.shape[1] != channels or channels % 16 or not has_tensor_cores(x.device, x.dtype):
        out = F.conv2d(x, weight, None, *geometry).contiguous(memory_format=torch.channels_last)
        launch(
            finish_kernel, (-(-pixels // 64), -(-features // 64), 1), (out, *after), (pixels, features // 8),
            (eps, ACTIVATION_NUMBERS[activation], 64, early), launch_pdl=early,
        )  # fmt: skip
        return out
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    tile = _tile_for(pixels, features, is_mostly_residual=residual is not None and weight.shape[1:].numel() <= 256)
    depth = min(tile.depth, channels & -channels)
    launch(
        convolution_kernel, (_blocks(tile, pixels, features), 1, 1),
        (x, weight.permute(0, 2, 3, 1).contiguous(), out, *after),
        (pixels, *area, height, width, channels // depth, features // 8),
        (eps, *window, *geometry.stride, *geometry.padding, *geometry.dilation, ACTIVATION_NUMBERS[activation],
         tile.pixels, tile.features, depth, early),
        launch_pdl=early, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _tile_for(pixels: int, features: int, *, is_mostly_residual: bool) -> _Tile:
    """The largest that gives enough blocks. These were the quickest for ResNet-50's layers on an H200."""
    tiles = (_TALL if features < _WIDE.features or is_mostly_residual else _WIDE, *_SMALLER)
    filled = (each for each in tiles if each.features <= max(features, 32))
    return next((each for each in filled if _blocks(each, pixels, features) >= _ENOUGH_BLOCKS), tiles[-1])


def _blocks(tile: _Tile, pixels: int, features: int) -> int:
    return -(-pixels // tile.pixels) * -(-features // tile.features)


def _suits(x: torch.Tensor, shape: tuple[int, ...], vectors: tuple, residual: torch.Tensor | None) -> bool:
    """Whether a kernel would stay inside its tensors, and give the layout that torch does."""
    batch, features, height, width = shape
    if not x.is_contiguous(memory_format=torch.channels_last) or x.stride(1) != 1 or x.shape[1] == 1:
        return False
    if min(shape) < 1 or features % 8 or batch * height * width >= 2**30 or x.shape[1:].numel() >= 2**30:
        return False
    are_whole = all(each is None or (each.shape == (features,) and each.stride() == (1,)) for each in vectors)
    return are_whole and (residual is None or (residual.shape, residual.dtype) == (shape, x.dtype))
