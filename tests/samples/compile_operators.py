"""Compiles the operators' Triton kernels for GPUs that this machine need not have."""

import torch
import triton
from kernelloop.ops import launching
from operator_cases import cases, function
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

compiled = set()


def compile_instead(kernel, *args, grid, warmup, num_warps=4, num_stages=3, launch_pdl=False):
    constants = {each.name: x for each, x in zip(kernel.params, args, strict=True) if each.is_constexpr or x is None}
    types = {
        name: "constexpr" if name in constants else mangle_type(x)
        for name, x in zip(kernel.arg_names, args, strict=True)
    }
    source, target = ASTSource(kernel, types, constants), GPUTarget("cuda", architecture, 32)
    assert triton.compile(source, target, {"num_warps": num_warps, "num_stages": num_stages}).asm["cubin"]
    compiled.add((kernel.__name__, architecture))


triton.JITFunction.run = compile_instead
launching.overlaps = lambda device: architecture >= 90
launching.has_tensor_cores = lambda device, dtype: architecture >= 80
for architecture, dtype in [(90, torch.bfloat16), (75, torch.float16)]:
    for name, args, kwargs in [*cases(dtype, "cpu")][:: 1 if architecture == 90 else 4]:
        function(name, "cuda")(*args, **kwargs)
assert len({name for name, _ in compiled}) == 13, compiled
