#include <c10/cuda/CUDAStream.h>

constexpr int WIDTH = 1024, BYTES = 4 * WIDTH;

// One thread asks for the whole row. The barrier opens once that thread and all the bytes have arrived.
__global__ void smooth(const float* __restrict__ x, float* __restrict__ out) {
  __shared__ __align__(128) float row[WIDTH];
  __shared__ __align__(8) unsigned long long arrived;
  const unsigned barrier = __cvta_generic_to_shared(&arrived), target = __cvta_generic_to_shared(row);
  const int64_t start = int64_t(blockIdx.x) * WIDTH;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(BYTES) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(target), "l"(x + start), "r"(BYTES), "r"(barrier) : "memory");
  }
  __syncthreads();
  for (unsigned done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier) : "memory");
  for (int at = threadIdx.x; at < WIDTH; at += blockDim.x)
    out[start + at] = 0.5f * (row[at] + row[(at + WIDTH - 1) % WIDTH]);
}

torch::Tensor run(torch::Tensor x) {
  TORCH_CHECK(x.size(1) == WIDTH && reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0, "needs aligned rows of 1,024");
  auto out = torch::empty_like(x);
  smooth<<<x.size(0), 256, 0, c10::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>(), out.data_ptr<float>());
  return out;
}
