"""Up to three linear layers on a few rows, in one launch, with a norm before and a gate or residual after."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
from typing import Any

import torch
import triton
import triton.language as tl

from .launching import launch, load_fp32, overlaps, prefetch, take_turn


@triton.jit
def products(
    x, norm, weight, bias, line, lines, eps, offset, WIDTH: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr
):
    """The norm's scale is common to the whole row, so it is applied to the sums."""
    sums, squares = tl.zeros([LINES, STEP], tl.float32), tl.zeros([STEP], tl.float32)
    for start in range(0, WIDTH, STEP):
        column = start + tl.arange(0, STEP)
        row = load_fp32(x + column, column < WIDTH)
        if norm is not None:
            squares += row * row
            row *= load_fp32(norm + column, column < WIDTH) + offset
        tile = weight + line[:, None].to(tl.int64) * WIDTH + column[None, :]
        sums += load_fp32(tile, (line < lines)[:, None] & (column < WIDTH)[None, :]) * row[None, :]
    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    if bias is not None:
        result += load_fp32(bias + line, line < lines)
    return result


@triton.jit
def project_kernel(
    x, out, w0, w1, w2, b0, b1, b2, norm, residual, counter, eps, offset,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    # The blocks of one weight's lines are next to each other for all rows, so that they share it in the cache.
    row, block = tl.program_id(0), tl.program_id(1)
    x += row * WIDTH
    line = block * LINES + tl.arange(0, LINES)
    second: tl.constexpr = (N0 + LINES - 1) // LINES * LINES
    third: tl.constexpr = second + (N1 + LINES - 1) // LINES * LINES
    if OVERLAPS:
        first = block.to(tl.int64) * LINES
        if first < second:
            prefetch(w0, first * WIDTH, LINES * WIDTH, N0 * WIDTH)
            if ACTIVATION:
                prefetch(w1, first * WIDTH, LINES * WIDTH, N1 * WIDTH)
        elif first < third:
            prefetch(w1, (first - second) * WIDTH, LINES * WIDTH, N1 * WIDTH)
        else:
            prefetch(w2, (first - third) * WIDTH, LINES * WIDTH, N2 * WIDTH)
        take_turn()
    if ACTIVATION:
        gate = products(x, norm, w0, b0, line, N0, eps, offset, WIDTH, LINES, STEP)
        if ACTIVATION == 1:
            gate *= tl.sigmoid(gate)
        elif ACTIVATION == 2:
            gate *= tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
        else:
            gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067812)
        result = gate * products(x, norm, w1, b1, line, N0, eps, offset, WIDTH, LINES, STEP)
        at, inside = row * N0 + line, line < N0
    else:
        if block * LINES < second:
            result = products(x, norm, w0, b0, line, N0, eps, offset, WIDTH, LINES, STEP)
            at, inside = line, line < N0
        elif block * LINES < third:
            result = products(x, norm, w1, b1, line - second, N1, eps, offset, WIDTH, LINES, STEP)
            at, inside = N0 + line - second, line - second < N1
        else:
            result = products(x, norm, w2, b2, line - third, N2, eps, offset, WIDTH, LINES, STEP)
            at, inside = N0 + N1 + line - third, line - third < N2
        at += row * (N0 + N1 + N2)
    if residual is not None:
        result += load_fp32(residual + at, inside)
    tl.store(out + at, result, inside)
    if counter is not None:  # noqa: SIM102 (only this test is settled when the kernel is compiled)
        if row + block == 0:
            tl.store(counter, tl.load(counter) + 1)


def projector(weights: list[torch.Tensor], biases: Any, norm: Any, eps: float, offset: float, activation: int) -> Any:
    """Returns a function for a few rows times each weight."""
    width, sizes, missing = weights[0].shape[1], [each.shape[0] for each in weights], 3 - len(weights)
    columns = sizes[0] if activation else sum(sizes)
    # Enough blocks to fill the GPU, and no more than a grid can hold.
    lines, step = (4, 2048) if columns <= 4096 else (16, 256)
    blocks = sum(-(-size // lines) for size in (sizes[:1] if activation else sizes))
    held, early = (*weights, *weights[:1] * missing, *biases, *[None] * missing, norm), overlaps(weights[0].device)
    step = min(step, 1 << (width - 1).bit_length())
    constants = (eps, offset, *sizes, *[0] * missing, width, activation, lines, step, early)

    def project(x: torch.Tensor, residual: Any, counter: Any) -> torch.Tensor:
        *rows, found = x.shape
        if found != width:
            raise ValueError(f"The input has {found} columns, and the weights have {width}.")
        out, grid = x.new_empty((*rows, columns)), (x.numel() // width, blocks, 1)
        launch(project_kernel, grid, (x, out, *held, residual, counter), (), constants, launch_pdl=early)
        return out

    return project
