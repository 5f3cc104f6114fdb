"""Runs kernelloop_rng on an imagined GPU: `interpret` checks its numbers, and `compile` builds it for an H100."""

import sys

import kernelloop_rng as rng
import numpy as np
import torch
import torch_launches
import triton
from probe_triton import fill_kernel
from triton.backends.compiler import GPUTarget

SEED, RESIDENT = 0xF234_5678_9ABC_DEF1, 768


class ImaginedGpu:
    offset = 4 * 2**32 - 8

    def advance(self, length):
        self.offset += length
        return SEED & 0xFFFFFFFF, SEED >> 32, False, self.offset - length

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def fill(kind, reservation, numel, call=0):
    out = torch.empty(numel)
    fill_kernel[(numel // 1024 + 1,)](out, numel, reservation, call, 0.5, kind)
    return out.numpy()


def interpret(gpu):
    # With elements of 1 MiB, torch would split a tensor at 2,048 of them.
    huge = type("Dtype", (), {"itemsize": 2**20, "is_complex": False})()
    for numel, dtype in [(1, torch.float32), (7001, torch.float32), (4097, huge), (9000, huge)]:
        limit = 2048 if dtype is huge else 2**29
        _, second = torch_launches.distribution(SEED, gpu.offset, numel, RESIDENT, limit)
        expected, end = torch_launches.distribution(SEED, second, numel, RESIDENT, limit)
        np.testing.assert_array_equal(fill("rand", rng.reserve_draws(numel, 2, dtype), numel, call=1), expected)
        assert gpu.offset == end

    for numel, width in [(7001, 1), (7002, 2), (7004, 4), (7008, 8)]:
        expected, end = torch_launches.dropout(SEED, gpu.offset, numel, RESIDENT, width)
        mask = rng.reserve_dropout(torch.empty(numel, dtype=torch.float16), 0.5)
        np.testing.assert_array_equal(fill("keep", mask, numel), 2 * (expected < 0.5))
        assert gpu.offset == end

    # During capture, the seed and the base offset are read from memory.
    state = torch.tensor([SEED - 2**64, 400])
    rng._advance = lambda length: (state.data_ptr(), state[1:].data_ptr(), True, 8)
    expected, _ = torch_launches.distribution(SEED, 408, 100, RESIDENT, 100)
    np.testing.assert_array_equal(fill("rand", rng.reserve_draws(100), 100), expected)


def compile_all(gpu):
    triton.runtime.driver.set_active(gpu)

    def build(kind, reservation):
        return fill_kernel.warmup(torch.float32, 1, reservation, 0, 0.5, kind, grid=(1,))

    for kind in ("rand", "exponential", "bernoulli"):
        build(kind, rng.reserve_draws(4096))
    build("bernoulli", rng.reserve_bernoulli(4096))
    build("keep", rng.reserve_dropout(torch.empty(4096, dtype=torch.float16), 0.5))
    build("randn", rng.reserve_draws(2**30 + 1))
    assert len({id(build("randn", rng.reserve_draws(numel))) for numel in (1, 16, 4096, 10**6, 1)}) == 1


if __name__ == "__main__":
    gpu = ImaginedGpu()
    rng._advance, rng._resident_threads = gpu.advance, lambda device: RESIDENT
    torch.cuda.current_device = gpu.get_current_device
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]](gpu)
