#include <c10/cuda/CUDAStream.h>
#include <kernelloop/rng.cuh>

constexpr int MAX_WIDTH = 1024;
constexpr int QUADS = MAX_WIDTH / 4 / THREADS;

__device__ __forceinline__ float block_sum(float value, float* partial) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0.0f;
  for (int warp = 0; warp < THREADS / 32; ++warp) total += partial[warp];
  return total;
}

// A block takes one row and holds it in registers, so that each input is read once.
__global__ void __launch_bounds__(THREADS) fused_kernel(
    const float4* __restrict__ x, const float4* __restrict__ residual, const float4* __restrict__ weight,
    const float4* __restrict__ bias, float4* __restrict__ out, int quads, kernelloop::DropoutMask mask) {
  __shared__ float sums[THREADS / 32], squares[THREADS / 32];
  const int64_t row = int64_t(blockIdx.x) * quads;
  float4 mixed[QUADS];
  float sum = 0.0f;
#pragma unroll
  for (int k = 0; k < QUADS; ++k) {
    const int i = k * THREADS + threadIdx.x;
    if (i >= quads) continue;
    const float4 a = x[row + i], r = residual[row + i];
    const kernelloop::Four<bool> keep = mask.keep4(4 * (row + i));
    mixed[k] = make_float4(a.x * keep[0] * mask.scale + r.x, a.y * keep[1] * mask.scale + r.y,
                           a.z * keep[2] * mask.scale + r.z, a.w * keep[3] * mask.scale + r.w);
    sum += mixed[k].x + mixed[k].y + mixed[k].z + mixed[k].w;
  }
  const float mean = block_sum(sum, sums) / (4 * quads);

  float square = 0.0f;
#pragma unroll
  for (int k = 0; k < QUADS; ++k) {
    if (k * THREADS + threadIdx.x >= quads) continue;
    const float4 m = make_float4(mixed[k].x - mean, mixed[k].y - mean, mixed[k].z - mean, mixed[k].w - mean);
    square += m.x * m.x + m.y * m.y + m.z * m.z + m.w * m.w;
    mixed[k] = m;
  }
  const float scale = rsqrtf(block_sum(square, squares) / (4 * quads) + 1e-5f);

#pragma unroll
  for (int k = 0; k < QUADS; ++k) {
    const int i = k * THREADS + threadIdx.x;
    if (i >= quads) continue;
    const float4 m = mixed[k], w = weight[i], b = bias[i];
    out[row + i] = make_float4(m.x * scale * w.x + b.x, m.y * scale * w.y + b.y,
                               m.z * scale * w.z + b.z, m.w * scale * w.w + b.w);
  }
}

static float4* quads_of(const torch::Tensor& tensor) {
  float* data = tensor.data_ptr<float>();
  TORCH_CHECK(tensor.is_contiguous() && reinterpret_cast<uintptr_t>(data) % 16 == 0, "needs dense, aligned tensors");
  return reinterpret_cast<float4*>(data);
}

torch::Tensor fused(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, torch::Tensor bias, double p) {
  const int width = x.size(-1);
  TORCH_CHECK(width % 4 == 0 && width <= MAX_WIDTH, "the width must be a multiple of 4, and at most ", MAX_WIDTH);
  torch::Tensor out = torch::empty_like(x);
  const kernelloop::DropoutMask mask = kernelloop::reserve_dropout(x, p);
  fused_kernel<<<x.numel() / width, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
      quads_of(x), quads_of(residual), quads_of(weight), quads_of(bias), quads_of(out), width / 4, mask);
  return out;
}
