"""Compiles the Triton starters for an H100, which this machine need not have."""

import torch
import triton
from kernelloop.ops import cuda
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

compiled = []


def compile_instead(kernel, *args, grid, warmup, num_warps=4, launch_pdl=False):
    constants = {each.name: x for each, x in zip(kernel.params, args, strict=True) if each.is_constexpr or x is None}
    types = {
        name: "constexpr" if name in constants else mangle_type(x)
        for name, x in zip(kernel.arg_names, args, strict=True)
    }
    source = ASTSource(kernel, types, constants)
    compiled.append(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps}).asm["cubin"])


triton.JITFunction.run = compile_instead
cuda.gemv.overlaps = cuda.attention.overlaps = lambda device: True
for dtype in (torch.bfloat16, torch.float32):
    x, weight, matrix, cache = (
        torch.empty(shape, dtype=dtype) for shape in [(1, 1, 576), 576, (576, 576), (1, 3, 256, 64)]
    )
    position, allowed = torch.tensor(3), torch.ones(1, 1, 1, 256, dtype=torch.bool)
    cuda.rms_norm(x, x, weight, 1e-6, 0.0)
    cuda.projector([matrix, matrix[:192], matrix[:192]], [weight, None, None], weight, 1e-6, 0.0, 0)(x, None, None)
    cuda.projector([matrix], [None], None, 0.0, 0.0, 0)(x, x, position)
    for activation in (1, 2, 3):
        cuda.projector([matrix, matrix], [None, None], weight, 1e-6, 0.0, activation)(x, None, None)
    for how in [(position, allowed, None, None), (None, None, weight, weight), (None, allowed.to(dtype), None, None)]:
        cuda.attend(x.new_empty(1, 1, 960), weight[None, :64], weight[None, :64], cache, cache, *how, 1e-6, 0.0, 0.125)
assert len(compiled) == 18 and all(compiled)
