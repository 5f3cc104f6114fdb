"""relu(x) + 1, with CuTe's tensors and CUTLASS's activation."""

from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <c10/cuda/CUDAStream.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/thread/activation.h>

__global__ void relu_kernel(const float* x, float* out, int count) {
  auto from = cute::make_tensor(cute::make_gmem_ptr(x), cute::make_shape(count));
  auto to = cute::make_tensor(cute::make_gmem_ptr(out), cute::make_shape(count));
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < cute::size(from)) to(at) = cutlass::epilogue::thread::ReLu<float>()(from(at)) + 1;
}

torch::Tensor relu(torch::Tensor x) {
  auto out = torch::empty_like(x);
  relu_kernel<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}
"""
extension = load_inline("cutlass_relu", "torch::Tensor relu(torch::Tensor x);", SOURCE, functions=["relu"])


class ModelNew(Model):  # noqa: F821
    def forward(self, x):
        return extension.relu(x)
