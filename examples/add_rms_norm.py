"""A candidate for the built-in problem add_rms_norm: one C++ loop in place of torch's operators.

kernelloop check add_rms_norm examples/add_rms_norm.py --device cpu
"""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <ATen/Parallel.h>

std::vector<torch::Tensor> add_rms_norm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, double eps) {
    auto out = torch::empty_like(x), total = torch::empty_like(x);
    const int64_t width = x.size(-1);
    const float* w = weight.data_ptr<float>();
    at::parallel_for(0, x.numel() / width, 16, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
            const float *a = x.data_ptr<float>() + row * width, *b = residual.data_ptr<float>() + row * width;
            float *t = total.data_ptr<float>() + row * width, *o = out.data_ptr<float>() + row * width;
            float squares = 0;
            #pragma omp simd reduction(+ : squares)
            for (int64_t i = 0; i < width; ++i) {
                t[i] = a[i] + b[i];
                squares += t[i] * t[i];
            }
            const float scale = 1 / std::sqrt(squares / width + eps);
            for (int64_t i = 0; i < width; ++i) o[i] = t[i] * scale * w[i];
        }
    });
    return {out, total};
}
"""
extension = load_inline("fused", SOURCE, functions=["add_rms_norm"], extra_cflags=["-O3", "-march=native", "-fopenmp"])


class ModelNew(torch.nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(1.0 + 0.1 * torch.randn(width))

    def forward(self, x, residual):
        return tuple(extension.add_rms_norm(x, residual, self.weight, self.eps))
