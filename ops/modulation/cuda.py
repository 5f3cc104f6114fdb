"""Modulation on a GPU: one block for each row, and one pass over it."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
import torch
import triton
import triton.language as tl

from ..dispatch import rows_in
from ..launching import launch, load_fp32, next_power_of_2, overlaps, wait_for_previous_kernel
from ..norm.cuda import affine, check_widths, moments, warps_for
from ..norm.reference import norm_arguments
from . import reference
from .reference import Modulation


@triton.jit(do_not_specialize=["tokens"])
def modulation_kernel(
    x, residual, gate, scale, shift, weight, bias, out, totals, tokens, eps, offset, scale_offset,
    GATE_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, SHIFT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        wait_for_previous_kernel()
    column, sample = tl.arange(0, BLOCK), (tl.program_id(0) // tokens).to(tl.int64)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = load_fp32(x + at, inside)
    if gate is not None:
        row *= load_fp32(gate + sample * GATE_STRIDE + column, inside)
    if residual is not None:
        row += load_fp32(residual + at, inside)
    if totals is not None:
        tl.store(totals + at, row, inside)
    if KIND != 0:
        mean, factor = moments(row, inside, eps, WIDTH, KIND)
        row = affine((row - mean) * factor, column, inside, weight, bias, offset)
        if scale is not None:
            row *= load_fp32(scale + sample * SCALE_STRIDE + column, inside) + scale_offset
        if shift is not None:
            row += load_fp32(shift + sample * SHIFT_STRIDE + column, inside)
        tl.store(out + at, row, inside)


def modulation(
    x: torch.Tensor, how: Modulation | None, residual: torch.Tensor | None = None, gate: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    vectors, width = (gate, *(how[1:3] if how else (None, None))), x.shape[-1]
    fit = all(y is None or (y.shape == (len(x), 1, width) and y.stride(2) == 1) for y in vectors)
    if not (fit and x.dim() == 3 and x.numel()) or (residual is not None and residual.shape != x.shape):
        return reference.modulation(x, how, residual, gate)
    check_widths(how and how.norm, width)
    kind, weight, bias, eps, offset = norm_arguments(how and how.norm)
    x, residual, early = x.contiguous(), None if residual is None else residual.contiguous(), overlaps(x.device)
    out = torch.empty_like(x) if how else None
    totals = None if how and residual is None and gate is None else torch.empty_like(x)
    launch(
        modulation_kernel, (rows_in(x), 1, 1), (x, residual, *vectors, weight, bias, out, totals), (x.shape[1],),
        (eps, offset, how.offset if how else 0.0, *(0 if y is None else y.stride(0) for y in vectors),
         width, kind, block := next_power_of_2(width), early),
        launch_pdl=early, num_warps=warps_for(block),
    )  # fmt: skip
    total = x if totals is None else totals
    return total if out is None else out, total
