"""The norm on a GPU: one block for each row."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
import torch
import triton
import triton.language as tl

from ..dispatch import rows_in
from ..launching import launch, load_fp32, next_power_of_2, overlaps, wait_for_previous_kernel
from .reference import Norm, norm_arguments


@triton.jit
def moments(row, inside, eps, WIDTH: tl.constexpr, KIND: tl.constexpr):
    """The mean to subtract from a row, and the factor to scale it by. The row is zero outside its width."""
    mean = 0.0
    if KIND == 2:
        mean = tl.sum(row) / WIDTH
        row = tl.where(inside, row - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(row * row) / WIDTH + eps)


@triton.jit
def affine(row, column, inside, weight, bias, offset):
    if weight is not None:
        row *= load_fp32(weight + column, inside) + offset
    if bias is not None:
        row += load_fp32(bias + column, inside)
    return row


@triton.jit
def norm_kernel(
    x, residual, weight, bias, out, totals, eps, offset,
    WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        wait_for_previous_kernel()
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = load_fp32(x + at, inside)
    if residual is not None:
        row += load_fp32(residual + at, inside)
    if totals is not None:
        tl.store(totals + at, row, inside)
    mean, scale = moments(row, inside, eps, WIDTH, KIND)
    tl.store(out + at, affine((row - mean) * scale, column, inside, weight, bias, offset), inside)


def warps_for(block: int) -> int:
    """For one row of this size. Each thread then has two loads of 16 bytes in flight."""
    return min(max(block // 512, 1), 16)


def check_widths(how: Norm | None, width: int) -> None:
    if how and any(each is not None and each.numel() != width for each in how[:2]):
        raise ValueError(f"The norm's weights do not fit rows of {width}.")


def norm(
    x: torch.Tensor, how: Norm, residual: torch.Tensor | None = None, keeps_sum: bool = True
) -> tuple[torch.Tensor, ...]:
    kind, weight, bias, eps, offset = norm_arguments(how)
    rows, width, early = x.contiguous(), x.shape[-1], overlaps(x.device)
    check_widths(how, width)
    residual = None if residual is None else residual.reshape(x.shape).contiguous()
    out, totals = torch.empty_like(rows), torch.empty_like(rows) if residual is not None and keeps_sum else None
    if x.numel():
        launch(
            norm_kernel, (rows_in(x), 1, 1), (rows, residual, weight, bias, out, totals), (),
            (eps, offset, width, kind, block := next_power_of_2(width), early),
            launch_pdl=early, num_warps=warps_for(block),
        )  # fmt: skip
    return (out, x if totals is None else totals)[: 1 + keeps_sum]
