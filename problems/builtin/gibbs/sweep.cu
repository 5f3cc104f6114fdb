#include <c10/cuda/CUDAStream.h>
#include <kernelloop/rng.cuh>

constexpr int MAX_DIM = 64;

// A warp takes one chain, and lane l holds the coordinates l and l + 32. Each lane keeps the running sum of its own
// coordinates, so that a step of the sweep is one shuffle and no reduction.
__global__ void __launch_bounds__(THREADS) sweep_kernel(
    const float* __restrict__ x, const float* __restrict__ precision, const float* __restrict__ mu,
    float* __restrict__ out, int chains, int dim, kernelloop::Draws noise) {
  // pull[k][j] is the effect of coordinate k on the mean of coordinate j. The padding avoids bank conflicts.
  __shared__ float pull[MAX_DIM][MAX_DIM + 1];
#pragma unroll
  for (int pass = 0; pass < MAX_DIM * MAX_DIM / THREADS; ++pass) {
    const int i = pass * THREADS + threadIdx.x, j = i / MAX_DIM, k = i % MAX_DIM;
    pull[k][j] = j < dim && k < dim ? -precision[j * dim + k] / precision[j * dim + j] : 0.0f;
  }

  const int lane = threadIdx.x % 32;
  const int64_t chain = int64_t(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  float old_value[2] = {}, new_value[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int j = lane + 32 * half;
    if (chain < chains && j < dim) {
      old_value[half] = x[chain * dim + j];
      // The reference's j-th call of randn(chains) gives coordinate j its noise.
      new_value[half] = mu[j] + sqrtf(1.0f / precision[j * dim + j]) * noise.randn(chain, j);
    }
  }
  __syncthreads();

  // Later coordinates act with their old values.
#pragma unroll
  for (int k = 1; k < MAX_DIM; ++k) {
    const float value = __shfl_sync(0xffffffff, old_value[k / 32], k % 32);
    if (lane < k) new_value[0] += pull[k][lane] * value;
    if (lane + 32 < k) new_value[1] += pull[k][lane + 32] * value;
  }
  // Earlier ones act with their new values. Coordinate k is final when the loop reaches it.
#pragma unroll
  for (int k = 0; k < MAX_DIM - 1; ++k) {
    const float value = __shfl_sync(0xffffffff, new_value[k / 32], k % 32);
    if (lane > k) new_value[0] += pull[k][lane] * value;
    if (lane + 32 > k) new_value[1] += pull[k][lane + 32] * value;
  }

  if (chain < chains && lane < dim) out[chain * dim + lane] = new_value[0];
  if (chain < chains && lane + 32 < dim) out[chain * dim + lane + 32] = new_value[1];
}

torch::Tensor sweep(torch::Tensor x, torch::Tensor precision, torch::Tensor mu) {
  TORCH_CHECK(x.size(1) <= MAX_DIM, "this kernel takes at most ", MAX_DIM, " coordinates");
  x = x.contiguous();
  const int chains = x.size(0), dim = x.size(1), warps = THREADS / 32;
  torch::Tensor out = torch::empty_like(x);
  const kernelloop::Draws noise = kernelloop::reserve_draws(chains, dim);
  sweep_kernel<<<(chains + warps - 1) / warps, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), precision.data_ptr<float>(), mu.data_ptr<float>(), out.data_ptr<float>(), chains, dim, noise);
  return out;
}
