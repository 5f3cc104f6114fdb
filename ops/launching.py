"""What the Triton kernels share: a quick launch, dependent launch on Hopper, loads and activations."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
"""Where a softmax's running maximum starts. An additive mask can put every score there, and -inf would give NaN."""


@functools.cache
def overlaps(device: torch.device) -> bool:
    """From Hopper on, a kernel can start while the one before it runs. These take less time to run than to start."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@functools.cache
def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Such as Triton's `dot` uses without losing precision. Its interpreter stands for them."""
    return device.type != "cuda" or (dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] >= 8)


compiled: dict[Any, Any] = {}


def launch(kernel: Any, grid: Any, tensors: Any, numbers: Any, constants: Any, **options: Any) -> None:
    """Triton's own lookup of a compiled kernel takes longer than these run. No number may be specialised on."""
    addresses: list[Any] = [None if x is None else x.data_ptr() for x in tensors]
    kinds: list[Any] = [
        x is None or (x.dtype, x.get_device(), at % 16) for x, at in zip(tensors, addresses, strict=True)
    ]
    if (found := compiled.get(key := (id(kernel), constants, *kinds))) is None:
        compiled[key] = kernel[grid](*tensors, *numbers, *constants, **options)
        return
    stream = torch._C._cuda_getCurrentRawStream(kinds[0][1])
    found.run(*grid, stream, found.function, found.packed_metadata, None, None, None, *addresses, *numbers, *constants)


@triton.jit
def prefetch(start, first, count, total):
    """Up to 16 KB into the L2 cache. That is safe even while the kernel before this one writes there."""
    steps = tl.arange(0, 128) * (1024 // start.dtype.element_ty.primitive_bitwidth)
    at = tl.minimum(first + tl.minimum(steps, count - 1), total - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [(start + at).to(tl.int64)], tl.int32, False, 1)


@triton.jit
def wait_for_previous_kernel():
    """Nothing may be loaded or stored before this."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def load_fp32(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def normal_cdf(x):
    """Within 1e-7, by Abramowitz and Stegun's 7.1.26. With `erf`, a GELU takes longer than its memory traffic."""
    t = 1 / (1 + 0.2316418882 * tl.abs(x))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * tl.exp2(-0.7213475204 * x * x)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activate(x, KIND: tl.constexpr):
    """`KIND` is the place in activations.py."""
    if KIND == 1:
        x *= tl.sigmoid(x)
    elif KIND == 2:
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif KIND == 3:
        x *= normal_cdf(x)
    elif KIND == 4:
        x = tl.where(x < 0, 0.0, x)
    elif KIND == 5:
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == 6:
        x *= tl.sigmoid(1.702 * x)
    return x


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
