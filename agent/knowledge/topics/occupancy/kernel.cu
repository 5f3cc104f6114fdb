#include <c10/cuda/CUDAStream.h>

__global__ void __launch_bounds__(256) turn(const float* __restrict__ x, float* out, int rows, int columns) {
  __shared__ float tile[32][33];  // The extra element puts a column in 32 different banks.
  const int top = blockIdx.y * 32, left = blockIdx.x * 32, lane = threadIdx.x;
  for (int at = threadIdx.y; at < 32; at += 8)
    if (top + at < rows && left + lane < columns) tile[at][lane] = x[int64_t(top + at) * columns + left + lane];
  __syncthreads();
  for (int at = threadIdx.y; at < 32; at += 8)
    if (left + at < columns && top + lane < rows) out[int64_t(left + at) * rows + top + lane] = tile[lane][at] + 1;
}

torch::Tensor run(torch::Tensor x) {
  const int rows = x.size(0), columns = x.size(1);
  auto out = torch::empty({columns, rows}, x.options());
  const dim3 grid((columns + 31) / 32, (rows + 31) / 32), block(32, 8);
  turn<<<grid, block, 0, c10::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>(), out.data_ptr<float>(), rows, columns);
  return out;
}
