#include <c10/cuda/CUDAStream.h>
#include <cuda_pipeline.h>

constexpr int WIDTH = 1024, THREADS = WIDTH / 4;

// Each block walks over rows. While it works on one, the next is on its way into the other buffer.
__global__ void smooth(const float* __restrict__ x, float* __restrict__ out, int rows) {
  __shared__ __align__(16) float buffers[2][WIDTH];
  const int own = 4 * threadIdx.x;
  __pipeline_memcpy_async(&buffers[0][own], x + int64_t(blockIdx.x) * WIDTH + own, 16);
  __pipeline_commit();
  for (int row = blockIdx.x, turn = 0; row < rows; row += gridDim.x, turn ^= 1) {
    const int next = row + gridDim.x;
    if (next < rows) __pipeline_memcpy_async(&buffers[turn ^ 1][own], x + int64_t(next) * WIDTH + own, 16);
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();
    for (int at = threadIdx.x; at < WIDTH; at += THREADS)
      out[int64_t(row) * WIDTH + at] = 0.5f * (buffers[turn][at] + buffers[turn][(at + WIDTH - 1) % WIDTH]);
    __syncthreads();
  }
}

torch::Tensor run(torch::Tensor x) {
  TORCH_CHECK(x.size(1) == WIDTH && reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0, "needs aligned rows of 1,024");
  auto out = torch::empty_like(x);
  const int rows = x.size(0);
  smooth<<<(rows + 3) / 4, THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), rows);
  return out;
}
