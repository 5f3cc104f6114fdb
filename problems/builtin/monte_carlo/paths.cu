#include <c10/cuda/CUDAStream.h>
#include <kernelloop/rng.cuh>

__global__ void __launch_bounds__(THREADS) paths_kernel(
    const float* __restrict__ spot, const float* __restrict__ volatility, float* __restrict__ average,
    float* __restrict__ highest, int64_t paths, int steps, float rate, float dt, kernelloop::Draws noise) {
  const int64_t path = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  if (path >= paths) return;
  const float sigma = volatility[path], drift = (rate - 0.5f * sigma * sigma) * dt, spread = sigma * sqrtf(dt);
  float price = spot[path], peak = price, total = 0.0f;
#pragma unroll UNROLL
  for (int step = 0; step < steps; ++step) {
    price *= expf(drift + spread * noise.randn(path, step));
    peak = fmaxf(peak, price);
    total += price;
  }
  average[path] = total / steps;
  highest[path] = peak;
}

std::tuple<torch::Tensor, torch::Tensor> simulate(
    torch::Tensor spot, torch::Tensor volatility, int64_t steps, double rate, double dt) {
  spot = spot.contiguous();
  volatility = volatility.contiguous();
  const int64_t paths = spot.numel();
  torch::Tensor average = torch::empty_like(spot), highest = torch::empty_like(spot);
  const kernelloop::Draws noise = kernelloop::reserve_draws(paths, steps);
  paths_kernel<<<(paths + THREADS - 1) / THREADS, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
      spot.data_ptr<float>(), volatility.data_ptr<float>(), average.data_ptr<float>(), highest.data_ptr<float>(),
      paths, steps, rate, dt, noise);
  return {average, highest};
}
