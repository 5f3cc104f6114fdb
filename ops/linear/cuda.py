"""Linear layers on a GPU. A few rows take one launch, which reads each weight once. Many rows go to cuBLAS."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false, reportPossiblyUnboundVariable=false
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ..activations import ACTIVATION_NUMBERS, ACTIVATIONS
from ..dispatch import rows_in
from ..launching import activate, launch, load_fp32, next_power_of_2, overlaps, prefetch, wait_for_previous_kernel
from ..norm import cuda as norms
from ..norm.cuda import affine, moments
from ..norm.reference import Norm, norm_arguments
from . import reference

_MOST_BLOCKS = 65535
_MOST_REREAD = 24 * 2**20
"""Each further row reads the weights again, from the L2 cache. Beyond so many bytes, tensor cores are quicker."""
_EPILOGUE_BLOCK = 2048


@triton.jit
def gemv(
    x, weight, bias, n, out_features, norm_weight, norm_bias, eps, offset,
    K: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr, NORM: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_ROW: tl.constexpr,
):  # fmt: skip
    """One row times the weight's rows `n`."""
    # An RMS norm's scale is common to the whole row, so it is applied to the sums, and nothing waits for it.
    SCALES_LAST: tl.constexpr = NORM == 1 and norm_bias is None
    mean, scale = 0.0, 1.0
    if NORM != 0 and not SCALES_LAST:
        whole = tl.arange(0, BLOCK_ROW)
        mean, scale = moments(load_fp32(x + whole, whole < K), whole < K, eps, K, NORM)
    sums, squares = tl.zeros([BLOCK_N, BLOCK_K], tl.float32), tl.zeros([BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        row = load_fp32(x + k, k < K)
        if SCALES_LAST:
            squares += row * row
        elif NORM != 0:
            row = tl.where(k < K, (row - mean) * scale, 0.0)
        row = affine(row, k, k < K, norm_weight, norm_bias, offset)
        tile = weight + n[:, None].to(tl.int64) * STRIDE_N + k[None, :].to(tl.int64) * STRIDE_K
        sums += load_fp32(tile, (n < out_features)[:, None] & (k < K)[None, :]) * row[None, :]
    result = tl.sum(sums, 1)
    if SCALES_LAST:
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        result += load_fp32(bias + n, n < out_features)
    return result


@triton.jit
def linear_kernel(
    x, out, w0, w1, w2, b0, b1, b2, norm_weight, norm_bias, residual, counter, eps, offset,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr,
    STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr, NORM: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_ROW: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    # The blocks of one part of a weight are next to each other for all rows, so that they share it in the cache.
    row, block = tl.program_id(0), tl.program_id(1)
    x += row * K
    n = block * BLOCK_N + tl.arange(0, BLOCK_N)
    second: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    third: tl.constexpr = second + (N1 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    if OVERLAPS:
        if STRIDE_N == K:
            first = block.to(tl.int64) * BLOCK_N
            if first < second:
                prefetch(w0, first * K, BLOCK_N * K, N0 * K)
                if GATED:
                    prefetch(w1, first * K, BLOCK_N * K, N1 * K)
            elif first < third:
                prefetch(w1, (first - second) * K, BLOCK_N * K, N1 * K)
            else:
                prefetch(w2, (first - third) * K, BLOCK_N * K, N2 * K)
        wait_for_previous_kernel()
    if GATED:
        gate = gemv(x, w0, b0, n, N0, norm_weight, norm_bias, eps, offset,
                    K, STRIDE_N, STRIDE_K, NORM, BLOCK_N, BLOCK_K, BLOCK_ROW)  # fmt: skip
        up = gemv(x, w1, b1, n, N0, norm_weight, norm_bias, eps, offset,
                  K, STRIDE_N, STRIDE_K, NORM, BLOCK_N, BLOCK_K, BLOCK_ROW)  # fmt: skip
        result, at, inside = activate(gate, ACTIVATION) * up, row * N0 + n, n < N0
    else:
        if block * BLOCK_N < second:
            result = gemv(x, w0, b0, n, N0, norm_weight, norm_bias, eps, offset,
                          K, STRIDE_N, STRIDE_K, NORM, BLOCK_N, BLOCK_K, BLOCK_ROW)  # fmt: skip
            at, inside = n, n < N0
        elif block * BLOCK_N < third:
            result = gemv(x, w1, b1, n - second, N1, norm_weight, norm_bias, eps, offset,
                          K, STRIDE_N, STRIDE_K, NORM, BLOCK_N, BLOCK_K, BLOCK_ROW)  # fmt: skip
            at, inside = N0 + n - second, n - second < N1
        else:
            result = gemv(x, w2, b2, n - third, N2, norm_weight, norm_bias, eps, offset,
                          K, STRIDE_N, STRIDE_K, NORM, BLOCK_N, BLOCK_K, BLOCK_ROW)  # fmt: skip
            at, inside = N0 + N1 + n - third, n - third < N2
        result = activate(result, ACTIVATION)
        at += row * (N0 + N1 + N2)
    if residual is not None:
        result += load_fp32(residual + at, inside)
    tl.store(out + at, result, inside)
    if counter is not None:  # noqa: SIM102 (only this test is settled when the kernel is compiled)
        if row + block == 0:
            tl.store(counter, tl.load(counter) + 1)


@triton.jit(do_not_specialize=["sixteens", "count"])
def epilogue_kernel(
    y, up, residual, sixteens, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, IS_ALIGNED: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """In place, for what cuBLAS has no epilogue for."""
    if OVERLAPS:
        wait_for_previous_kernel()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < (sixteens.to(tl.int64) * 16 if IS_ALIGNED else count)  # Only then are the loads wide.
    result = activate(load_fp32(y + at, inside), ACTIVATION)
    if up is not None:
        result *= load_fp32(up + at, inside)
    if residual is not None:
        result += load_fp32(residual + at, inside)
    tl.store(y + at, result, inside)


def tile_for(
    out_features: int, in_features: int, is_row_major: bool, rows: int = 1, block_n: int = 2, gated: bool = False
) -> tuple[int, int, int]:
    """`BLOCK_N`, `BLOCK_K` and warps: enough blocks to fill the GPU once, and no more than a grid can hold."""
    fewest, warps = next_power_of_2(out_features // (_MOST_BLOCKS - 3) + 1), 4
    if out_features >= 8192 and is_row_major and gated:
        block_n, block_k, warps = max(32, fewest), 256, 8
    elif out_features >= 32768 and is_row_major:  # A vocabulary.
        block_n, block_k = max(8, fewest), 1024
    elif not is_row_major and out_features >= 2048:
        block_n, block_k, warps = max(32, fewest), 512, 8
    elif not is_row_major and in_features > 1024:  # Few blocks, each of which waits for every step's loads.
        block_n, block_k, warps = 16, 1024, 8
    elif out_features > 4096 or not is_row_major:  # Down a column, 16 neighbours fill a 32-byte sector.
        block_n, block_k = max(16, fewest), 256
    elif in_features > 4096:
        block_n, block_k = block_n * (2 if out_features >= 2048 else 1), min(4096 // block_n, 2048)
    else:  # All batches of several rows share a tile, and so one compiled kernel.
        block_n = max(block_n, next_power_of_2(-(-out_features * (1 if rows == 1 else 4) // 1024)))
        block_k = min(4096 // block_n, 2048)
    return block_n, min(block_k, next_power_of_2(in_features)), warps


def linear(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: reference.Biases,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    counter: torch.Tensor | None = None,
    block_n: int = 2,
) -> torch.Tensor:
    """`block_n` is the fewest output features that one block computes."""
    if not reference.suits_gemv(x, weights) or _is_cublas_quicker(rows_in(x), weights):
        if counter is not None:
            counter.add_(1)
        return _by_cublas(x if norm is None else norms.norm(x, norm)[0], weights, biases, activation, gated, residual)
    sizes, width, strides = [each.shape[0] for each in weights], x.shape[-1], weights[0].stride()
    written, missing = sizes[:1] if gated else sizes, 3 - len(weights)
    out = x.new_empty((*x.shape[:-1], sum(written)))
    residual = None if residual is None else residual.reshape(out.shape).contiguous()
    kind, norm_weight, norm_bias, eps, offset = norm_arguments(norm)
    block_n, block_k, warps = tile_for(sum(written), width, strides[1] == 1, rows_in(x), block_n, gated)
    early = overlaps(x.device)
    launch(
        linear_kernel, (rows_in(x), sum(-(-size // block_n) for size in written), 1),
        (x.contiguous(), out, *weights, *[weights[0]] * missing, *biases, *[None] * missing,
         norm_weight, norm_bias, residual, counter),
        (),
        (eps, offset, *sizes, *[0] * missing, width, *strides, kind, ACTIVATION_NUMBERS[activation], gated,
         block_n, block_k, next_power_of_2(width), early),
        launch_pdl=early, num_warps=warps,
    )  # fmt: skip
    return out


def _is_cublas_quicker(rows: int, weights: Sequence[torch.Tensor]) -> bool:
    reread = (rows - 1) * sum(each.nbytes for each in weights)
    if weights[0].stride(1) != 1:
        return reread > _MOST_REREAD // 2
    return reread > (_MOST_REREAD // 3 if weights[0].shape[1] > 4096 else _MOST_REREAD)


def _by_cublas(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: reference.Biases,
    activation: str | None,
    gated: bool,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    if not gated and len(weights) > 1 and 4 * rows_in(x) >= x.shape[-1] and len({y is None for y in biases}) == 1:
        # To join the weights anew in each call costs less than to join the outputs, and no copy goes stale.
        weights, biases = [torch.cat([*weights])], [None if biases[0] is None else torch.cat([*biases])]
    if len(weights) == 1 and biases[0] is not None and activation in ("gelu_tanh", "relu") and x.is_cuda:
        rows = x.reshape(-1, x.shape[-1])
        y = torch._addmm_activation(biases[0], rows, weights[0].T, use_gelu=activation != "relu")
        parts, activation = [y.view(*x.shape[:-1], y.shape[-1])], None
    else:
        parts = [F.linear(x, weight, bias).contiguous() for weight, bias in zip(weights, biases, strict=True)]
    y, up = parts if gated else (parts[0] if len(parts) == 1 else torch.cat(parts, -1), None)
    if (activation or gated or residual is not None) and (count := y.numel()):
        residual, early = None if residual is None else residual.reshape(y.shape).contiguous(), overlaps(x.device)
        if count >= 2**31 or (gated and up.shape != y.shape):  # pyright: ignore[reportOptionalMemberAccess]
            y = ACTIVATIONS[activation](y) * (1 if up is None else up)
            return y if residual is None else y + residual
        launch(
            epilogue_kernel, (-(-count // _EPILOGUE_BLOCK), 1, 1), (y, up, residual), (count // 16, count),
            (ACTIVATION_NUMBERS[activation], _EPILOGUE_BLOCK, count % 16 == 0, early), launch_pdl=early,
        )  # fmt: skip
    return y
