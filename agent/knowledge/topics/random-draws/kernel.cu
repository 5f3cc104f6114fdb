#include <c10/cuda/CUDAStream.h>
#include <kernelloop/rng.cuh>

constexpr int STEPS = 8;

__global__ void walk(const float* __restrict__ x, float* __restrict__ out, int count, kernelloop::Draws noise) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  float value = x[at];
  for (int step = 0; step < STEPS; ++step) value = 0.9f * value + 0.1f * noise.randn(at, step);
  out[at] = value;
}

torch::Tensor run(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const int count = x.numel();
  const kernelloop::Draws noise = kernelloop::reserve_draws(count, STEPS);
  walk<<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), count, noise);
  return out;
}
