import torch
import triton
import triton.language as tl

KNOBS = {"ROWS": [4, 16]}
ROWS = 16


@triton.jit
def rms_norm(x, weight, out, scales, N, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * N + column, column < N, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / N + 1e-6)
    tl.store(scales + row, scale)
    tl.store(out + row * N + column, values * scale * tl.load(weight + column, column < N), column < N)


@triton.jit
def rms_norm_backward(grad, x, weight, scales, grad_x, parts, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = row * N + column, (row < M) & (column < N)
    scale, upstream = tl.load(scales + row, row < M, 0.0), tl.load(grad + at, inside, 0.0)
    normed = tl.load(x + at, inside, 0.0) * scale
    weighted = upstream * tl.load(weight + column, column < N, 0.0)
    tl.store(grad_x + at, (weighted - normed * tl.sum(weighted * normed, 1)[:, None] / N) * scale, inside)
    tl.store(parts + tl.program_id(0) * N + column, tl.sum(upstream * normed, 0)[None, :], column < N)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        (M, N), out = x.shape, torch.empty_like(x)
        scales = x.new_empty(M)
        rms_norm[(M,)](x, weight, out, scales, N, triton.next_power_of_2(N))
        ctx.save_for_backward(x, weight, scales)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        x, weight, scales = ctx.saved_tensors
        (M, N), programs = x.shape, triton.cdiv(len(x), ROWS)
        grad_x, parts = torch.empty_like(x), x.new_empty(programs, N)
        block = triton.next_power_of_2(N)
        rms_norm_backward[(programs,)](grad.contiguous(), x, weight, scales, grad_x, parts, M, N, ROWS, block)
        return grad_x, parts.sum(0) if ctx.needs_input_grad[1] else None


class ModelNew(Model):
    def forward(self, x):
        return RmsNorm.apply(x.contiguous(), self.weight)
