"""Writes out what a Triton reservation draws."""

import kernelloop_rng as rng
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "call"])
def fill_kernel(out, count, reservation, call, p, KIND: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    if KIND == "rand":
        values = rng.rand(reservation, i, call)
    elif KIND == "randn":
        values = rng.randn(reservation, i, call)
    elif KIND == "exponential":
        values = rng.exponential(reservation, i, call)
    elif KIND == "bernoulli":
        values = rng.bernoulli(reservation, p, i, call).to(tl.float32)
    else:
        values = rng.keep(reservation, i, call) * reservation.scale
    tl.store(out + i, values, i < count)
