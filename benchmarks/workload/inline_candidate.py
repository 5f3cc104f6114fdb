import torch
from torch.utils.cpp_extension import load_inline

SCALE = 2.0
extension = load_inline(
    "silu_VARIANT",
    cpp_sources="CPP_SOURCE",
    cuda_sources="CUDA_SOURCE",
    functions=["run_VARIANT"],
    extra_cflags=["-O3"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.run_VARIANT(x, SCALE)
