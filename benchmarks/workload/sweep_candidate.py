"""A Gibbs sweep around a mean, for a module that holds `precision`. It draws torch's own random stream."""

import kernelloop_rng as rng
import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def sweep(z, mean, precision, out, rows, noise, DIM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    at, inside = row[:, None] * DIM + column[None, :], (row < rows)[:, None] & (column < DIM)[None, :]
    centre = tl.load(mean + at, inside, other=0.0)
    away = tl.load(z + at, inside, other=0.0) - centre
    for i in range(DIM):
        variance = 1 / tl.load(precision + i * DIM + i)
        pull = tl.sum(away * tl.load(precision + i * DIM + column, (column < DIM) & (column != i), other=0.0), 1)
        drawn = tl.sqrt(variance) * rng.randn(noise, row, i) - variance * pull
        away = tl.where(column[None, :] == i, drawn[:, None], away)
    tl.store(out + at, centre + away, inside)


class ModelNew(Model):  # noqa: F821 (a candidate has its problem's names in scope)
    def forward(self, z, mean):
        (rows, dim), out = z.shape, torch.empty_like(z, memory_format=torch.contiguous_format)
        given = z.contiguous(), mean.contiguous(), self.module.precision
        sweep[(triton.cdiv(rows, 8),)](*given, out, rows, rng.reserve_draws(rows, dim), dim, 1 << dim.bit_length(), 8)
        return out
