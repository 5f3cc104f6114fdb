#include <c10/cuda/CUDAStream.h>

__device__ float apply(float value) { return (value < 0 ? 0 : value) * 0.5f + 1; }

// The first `quads` groups of four take the wide path, and the rest goes one by one.
__global__ void wide(const float* __restrict__ x, float* __restrict__ out, int64_t quads, int64_t count) {
  const int64_t first = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t at = first; at < quads; at += step) {
    const float4 v = reinterpret_cast<const float4*>(x)[at];
    reinterpret_cast<float4*>(out)[at] = make_float4(apply(v.x), apply(v.y), apply(v.z), apply(v.w));
  }
  for (int64_t at = 4 * quads + first; at < count; at += step) out[at] = apply(x[at]);
}

torch::Tensor run(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const int64_t count = x.numel(), quads = reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 ? 0 : count / 4;
  wide<<<count / 1024 + 1, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), quads, count);
  return out;
}
