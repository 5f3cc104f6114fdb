#include <c10/cuda/CUDAStream.h>

constexpr int THREADS = 256;

__global__ void rms_norm(const float* __restrict__ x, const float* __restrict__ weight, float* out, int width) {
  __shared__ float of_warps[THREADS / 32];
  const int64_t row = int64_t(blockIdx.x) * width;
  float sum = 0;
  for (int at = threadIdx.x; at < width; at += THREADS) sum += x[row + at] * x[row + at];
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < THREADS / 32; ++warp) sum += of_warps[warp];
  const float scale = rsqrtf(sum / width + 1e-6f);
  for (int at = threadIdx.x; at < width; at += THREADS) out[row + at] = x[row + at] * scale * weight[at];
}

torch::Tensor run(torch::Tensor x, torch::Tensor weight) {
  auto out = torch::empty_like(x);
  const int width = x.size(-1);
  rms_norm<<<x.numel() / width, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), weight.data_ptr<float>(), out.data_ptr<float>(), width);
  return out;
}
