"""Routed experts on a GPU, in two launches that read only the chosen experts. The host never sees the routing."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
import torch
import triton
import triton.language as tl

from ..activations import ACTIVATION_NUMBERS
from ..launching import activate, launch, overlaps, wait_for_previous_kernel
from ..linear.cuda import gemv, tile_for
from .reference import ExpertWeights, check_shapes


@triton.jit
def expand_kernel(
    x, chosen, gate, up, hidden, PER_TOKEN: tl.constexpr, ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    STRIDE_E: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        wait_for_previous_kernel()
    slot, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.load(chosen + slot).to(tl.int64)
    if (expert >= 0) & (expert < EXPERTS):
        row, at = x + slot // PER_TOKEN * K, expert * STRIDE_E
        gates = gemv(row, gate + at, None, n, N, None, None, 0.0, 0.0, K, STRIDE_N, STRIDE_K, 0, BLOCK_N, BLOCK_K, 1)
        ups = gemv(row, up + at, None, n, N, None, None, 0.0, 0.0, K, STRIDE_N, STRIDE_K, 0, BLOCK_N, BLOCK_K, 1)
        tl.store(hidden + slot * N + n, activate(gates, ACTIVATION) * ups, n < N)


@triton.jit
def mix_kernel(
    hidden, chosen, shares, down, out, PER_TOKEN: tl.constexpr,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    STRIDE_E: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        wait_for_previous_kernel()
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mixed = tl.zeros([BLOCK_N], tl.float32)
    for choice in range(PER_TOKEN):
        slot = token * PER_TOKEN + choice
        expert = tl.load(chosen + slot).to(tl.int64)
        if (expert >= 0) & (expert < EXPERTS):
            one = gemv(hidden + slot * K, down + expert * STRIDE_E, None, n, N, None, None, 0.0, 0.0,
                       K, STRIDE_N, STRIDE_K, 0, BLOCK_N, BLOCK_K, 1)  # fmt: skip
            mixed += tl.load(shares + slot).to(tl.float32) * one
    tl.store(out + token * N + n, mixed, n < N)


def experts(
    x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, weights: ExpertWeights, activation: str | None
) -> torch.Tensor:
    check_shapes(x, chosen, shares, weights)
    x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
    (tokens, per_token), early = chosen.shape, overlaps(x.device)
    hidden = x.new_empty((tokens * per_token, weights.gate.shape[1]), dtype=torch.float32)
    out = torch.empty_like(x)

    def run(kernel: object, rows: int, weight: torch.Tensor, tensors: tuple, *settings: int) -> None:
        block_n, block_k, warps = tile_for(weight.shape[1], weight.shape[2], weight.stride(2) == 1, rows)
        constants = (*settings, *weight.shape, *weight.stride(), block_n, block_k, early)
        launch(
            kernel, (rows, -(-weight.shape[1] // block_n), 1), tensors, (), constants, launch_pdl=early, num_warps=warps
        )

    if tokens:
        number = ACTIVATION_NUMBERS[activation]
        run(expand_kernel, len(hidden), weights.gate, (x, chosen, weights.gate, weights.up, hidden), per_token, number)
        run(mix_kernel, tokens, weights.down, (hidden, chosen, shares, weights.down, out), per_token)
    return out
