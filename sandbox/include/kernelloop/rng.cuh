// Draw, inside a kernel, the numbers that torch's own CUDA calls would give, and move the generator as they would.
//
//   __global__ void step(float* x, int n, kernelloop::Draws noise) {
//     const int i = blockIdx.x * blockDim.x + threadIdx.x;
//     if (i < n) for (int call = 0; call < 64; ++call) x[i] += noise.randn(i, call);
//   }
//   step<<<blocks, threads, 0, stream>>>(x, n, kernelloop::reserve_draws(n, 64));  // 64 x torch.randn(n)
//
// Reserve on every forward call, in the reference's order, one statement each: C++ does not fix the order of
// arguments. Reservations use the current device's default generator. draws.cuh has the methods for kernels.
#pragma once

#include "draws.cuh"

// A unit that holds kernels only is compiled without torch's headers.
#ifndef KERNELLOOP_DEVICE_UNIT

#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>

#include <mutex>

namespace kernelloop {
namespace detail {

inline uint32_t grid_threads(int64_t numel) {
  const int device = c10::cuda::current_device();
  int multiprocessors = 0, threads = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device));
  return grid_threads(numel, int64_t(multiprocessors) * (threads / 256 * 256));
}

inline Stretch advance(uint64_t call_length, int64_t calls) {
  TORCH_CHECK(calls >= 0, "kernelloop: cannot reserve ", calls, " calls");
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator();
  std::lock_guard<std::mutex> lock(generator.mutex());
  const at::PhiloxCudaState state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(call_length * calls);
  if (state.captured_) return {0, state.offset_intragraph_, state.seed_.ptr, state.offset_.ptr, call_length};
  return {state.seed_.val, state.offset_.val, nullptr, nullptr, call_length};
}

template <typename Reservation>
Reservation reserve(Reservation reservation, int64_t calls) {
  TORCH_CHECK(reservation.numel >= 0, "kernelloop: cannot reserve ", reservation.numel, " elements");
  reservation.stretch = advance(reservation.length(), calls);
  return reservation;
}

inline int64_t piece_limit(at::ScalarType dtype) { return (INT32_MAX - 1) / int64_t(c10::elementSize(dtype)) + 1; }

inline int dropout_width_log2(const at::Tensor& input) {
  if (!input.is_non_overlapping_and_dense()) return 0;
  const uint64_t address = reinterpret_cast<uint64_t>(input.const_data_ptr()), size = input.element_size();
  int log2 = 3;
  while (log2 > 0 && ((size << log2) > 16 || address % (size << log2) || input.numel() % (1 << log2))) --log2;
  return log2;
}

}  // namespace detail

// Stands for `calls` successive calls of rand, randn, exponential_ or bernoulli_(p), each on `numel` elements of `dtype`.
inline Draws reserve_draws(int64_t numel, int64_t calls = 1, at::ScalarType dtype = at::kFloat) {
  TORCH_CHECK(dtype != at::kDouble, "kernelloop: float64 tensors draw other numbers; use reserve_double_draws");
  TORCH_CHECK(!c10::isComplexType(dtype), "kernelloop: reserve a complex tensor as twice as many real elements");
  const float rounds_to_one = dtype == at::kHalf ? 1 - 1.0f / 4096 : dtype == at::kBFloat16 ? 1 - 1.0f / 512 : 1;
  return detail::reserve(Draws{{}, numel, detail::piece_limit(dtype), detail::grid_threads(numel), rounds_to_one}, calls);
}

inline DoubleDraws reserve_double_draws(int64_t numel, int64_t calls = 1) {
  return detail::reserve(DoubleDraws{{}, numel, detail::piece_limit(at::kDouble), detail::grid_threads(numel), 1}, calls);
}

// Stands for `calls` successive calls of torch.bernoulli on a tensor of `numel` probabilities.
inline BernoulliDraws reserve_bernoulli(int64_t numel, int64_t calls = 1) {
  return detail::reserve(BernoulliDraws{{}, numel}, calls);
}

// Stands for `calls` successive calls of F.dropout(input, p). The mask depends on the input's size, dtype and
// alignment and not on its values, so a new tensor like it will do where the kernel never stores the input.
inline DropoutMask reserve_dropout(const at::Tensor& input, double p, int64_t calls = 1) {
  TORCH_CHECK(p >= 0 && p <= 1, "kernelloop: a dropout probability lies between 0 and 1, not ", p);
  float keep_below = p == 0 ? 2.0f : float(1 - p);
  const float scale = p == 1 ? 0.0f : float(1.0 / float(1 - p));
  // For float64, torch compares its float32 uniform value with the unrounded probability.
  if (input.scalar_type() == at::kDouble && keep_below < 1 - p) keep_below = ::nextafterf(keep_below, 2.0f);
  const int64_t numel = input.numel();
  const int width_log2 = detail::dropout_width_log2(input);
  return detail::reserve(
      DropoutMask{{}, numel, detail::grid_threads(numel), width_log2, keep_below, scale, p > 0 && p < 1}, calls);
}

// For a loop whose body makes different kinds or sizes of draw. Reserve one pass, with one call each, and hand all
// of those reservations to this. Their `call` then counts passes.
template <typename... Reservations>
void repeat(int64_t passes, Reservations&... body) {
  TORCH_CHECK(passes >= 1, "kernelloop: a loop has at least one pass, not ", passes);
  const uint64_t pass_length = (body.stretch.call_length + ...);
  detail::advance(pass_length, passes - 1);
  ((body.stretch.call_length = pass_length), ...);
}

}  // namespace kernelloop

#endif  // KERNELLOOP_DEVICE_UNIT
