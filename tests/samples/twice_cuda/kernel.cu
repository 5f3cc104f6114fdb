#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "sum.cuh"

__global__ void twice_kernel(const float* x, float* y, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = sum(x[i], x[i]);
}

torch::Tensor twice(torch::Tensor x) {
  torch::Tensor y = torch::empty_like(x);
  const int count = x.numel();
  twice_kernel<<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), count);
  return y;
}
