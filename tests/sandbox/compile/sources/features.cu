// One of everything that real candidates do. Each function maps a float tensor x to something simple.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cooperative_groups.h>
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#include <torch/extension.h>

#include <vector>

using namespace nvcuda;
namespace cg = cooperative_groups;

#define DEVICE __device__ __forceinline__
#define THREADS 128
#define LAUNCH(kernel, n, ...) kernel<<<blocks_for(n), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(__VA_ARGS__)

constexpr int kTaps = 4;
enum class Mode { add, multiply };
using Accumulator = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

__constant__ float taps[kTaps];
__device__ int launches = 0;

__host__ __device__ int blocks_for(int n) { return (n + THREADS - 1) / THREADS; }

DEVICE int index_of_thread() { return cg::this_thread_block().thread_rank() + blockIdx.x * blockDim.x; }

struct Affine {
  float scale, shift;

  Affine(float scale, float shift) : scale{scale}, shift{shift} {}
  DEVICE float operator()(float v) const { return __fmaf_rn(v, scale, shift); }
};

namespace {

static __global__ void __launch_bounds__(THREADS) affine_kernel(const float* __restrict__ x, float* out, int n, Affine f) {
  const int i = index_of_thread();
  if (i < n) out[i] = f(x[i]);
}

}  // namespace

namespace ops {

template <typename T, Mode mode, int K = 3>
__global__ void combine_kernel(const T* __restrict__ x, T* __restrict__ out, int n) {
  const int i = index_of_thread();
  if (i < n) out[i] = mode == Mode::add ? float(x[i]) + K : float(x[i]) * K;
}

}  // namespace ops

__global__ void taps_kernel(const float* x, float* out, int n) {
  extern __shared__ float staged[];
  const int i = index_of_thread();
  if (i == 0) atomicAdd(&launches, 1);
  if (i >= n) return;
  staged[threadIdx.x] = x[i];
  float sum = 0;
#pragma unroll
  for (int t = 0; t < kTaps; ++t) sum += taps[t] * staged[threadIdx.x];
  out[i] = sum;
}

__global__ void round_kernel(const float* x, __half* half, __nv_bfloat16* brain, int n) {
  const int i = index_of_thread();
  if (i >= n) return;
  half[i] = __float2half(x[i]);
  brain[i] = __float2bfloat16(std::max(x[i], -std::numeric_limits<float>::infinity()));
}

__global__ void fill_kernel(float* out) {
  Accumulator tile;
  wmma::fill_fragment(tile, 7.0f);
  wmma::store_matrix_sync(out, tile, 16, wmma::mem_row_major);
}

torch::Tensor affine(torch::Tensor x, double scale, double shift) {
  const c10::cuda::CUDAGuard guard(x.device());
  auto out = torch::empty_like(x);
  LAUNCH(affine_kernel, x.numel(), x.data_ptr<float>(), out.data_ptr<float>(), x.numel(), Affine(scale, shift));
  return out;
}

torch::Tensor combine(const torch::Tensor& x, bool add) {
  auto out = torch::empty_like(x);
  const int n = x.numel();
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "combine", [&] {
    auto kernel = ops::combine_kernel<scalar_t, Mode::multiply, 5>;
    if (add)
      ops::combine_kernel<scalar_t, Mode::add><<<blocks_for(n), THREADS>>>(x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), n);
    else
      kernel<<<max(blocks_for(n), 1), THREADS>>>(x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), n);
  });
  return out;
}

std::tuple<torch::Tensor, int> filter(torch::Tensor x, std::vector<float> weights) {
  auto out = torch::empty_like(x);
  cudaMemcpyToSymbol(taps, weights.data(), sizeof(taps));
  cudaFuncSetAttribute(taps_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000);
  taps_kernel<<<blocks_for(x.numel()), THREADS, 60000>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  int count;
  cudaMemcpyFromSymbol(&count, launches, sizeof(int));
  return {out, count};
}

std::vector<torch::Tensor> rounded(torch::Tensor x) {
  auto half = torch::empty_like(x, torch::kHalf), brain = torch::empty_like(x, torch::kBFloat16);
  LAUNCH(round_kernel, x.numel(), x.data_ptr<float>(), (__half*)half.data_ptr(), (__nv_bfloat16*)brain.data_ptr(), x.numel());
  return {half, brain};
}

torch::Tensor sevens(torch::Tensor x) {
  auto out = torch::zeros({16, 16}, x.options());
  fill_kernel<<<1, 32>>>(out.data_ptr<float>());
  return out;
}

torch::Tensor doubled(torch::Tensor x) {
  auto out = x.clone();
  const float two = 2;
  cublasSscal(at::cuda::getCurrentCUDABlasHandle(), out.numel(), &two, out.data_ptr<float>(), 1);
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("affine", &affine, "scale * x + shift", py::arg("x"), py::arg("scale"), py::arg("shift") = 1.0);
  m.def("combine", &combine);
  m.def("filter", &filter);
  m.def("rounded", &rounded);
  m.def("sevens", &sevens);
  m.def("doubled", &doubled);
}
