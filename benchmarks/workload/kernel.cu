#include <torch/extension.h>

__global__ void silu_VARIANT(const float* x, float* out, int n, float scale) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float v = x[i] * scale;
  out[i] = v / (1.0f + expf(-v));
}

torch::Tensor run_VARIANT(torch::Tensor x, double scale) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  auto out = torch::empty_like(x);
  const int n = x.numel();
  silu_VARIANT<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), n, scale);
  return out;
}
