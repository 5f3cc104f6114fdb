// What nvcc gives host code unasked, for the half of a .cu file that g++ compiles.
#pragma once

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <utility>

// cuda_runtime.h shows its typed overloads (cudaMemcpyToSymbol, cudaFuncSetAttribute) to nvcc only. So read first
// what it includes, skip the device library by its include guards, and let it believe that we are nvcc.
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <crt/host_config.h>
#include <channel_descriptor.h>
#include <cuda_runtime_api.h>
#include <driver_functions.h>
#include <library_types.h>
#include <vector_functions.h>
#define __COMMON_FUNCTIONS_H__
#define __DEVICE_FUNCTIONS_H__
#define __DEVICE_LAUNCH_PARAMETERS_H__
#define __CUDACC__
#include <cuda_runtime.h>
#undef __CUDACC__
#undef __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__

// A kernel template has a placeholder body here. `used` emits every instance, even one in dead code, so the object's
// symbols list exactly what nvcc would have instantiated. The link then takes nvcc's definitions.
#undef __global__
#define __global__ __attribute__((used, noipa))
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __cluster_dims__
#define __cluster_dims__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __noinline__
#define __noinline__

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, CUstream_st* stream);

namespace kernelloop {

// The template's comma stands outside parentheses as in <<<grid, block>>>, so macros split their arguments alike.
template <int, int>
unsigned configure(dim3 grid, dim3 block, size_t shared_bytes = 0, CUstream_st* stream = nullptr) {
  return __cudaPushCallConfiguration(grid, block, shared_bytes, stream);
}

// The body of a __device__ member function.
[[noreturn]] __attribute__((error("host code calls a __device__ function"))) void device_only();

}  // namespace kernelloop

// Exactly nvcc's overloads, so that min(int, long) is ambiguous here too.
#define KERNELLOOP_MIN_MAX(R, A, B)                                      \
  inline R min(const A a, const B b) { return R(a) < R(b) ? R(a) : R(b); } \
  inline R max(const A a, const B b) { return R(a) > R(b) ? R(a) : R(b); }
#define KERNELLOOP_INTEGER_MIN_MAX(S, U) \
  KERNELLOOP_MIN_MAX(S, S, S) KERNELLOOP_MIN_MAX(U, U, U) KERNELLOOP_MIN_MAX(U, S, U) KERNELLOOP_MIN_MAX(U, U, S)
#define KERNELLOOP_REAL_MIN_MAX(R, A, B)                              \
  inline R min(const A a, const B b) { return std::fmin(R(a), R(b)); } \
  inline R max(const A a, const B b) { return std::fmax(R(a), R(b)); }

namespace kernelloop {
using ullong = unsigned long long;
using llong = long long;
using ulong = unsigned long;
}  // namespace kernelloop

KERNELLOOP_INTEGER_MIN_MAX(int, unsigned)
KERNELLOOP_INTEGER_MIN_MAX(long, kernelloop::ulong)
KERNELLOOP_INTEGER_MIN_MAX(kernelloop::llong, kernelloop::ullong)
KERNELLOOP_REAL_MIN_MAX(float, float, float)
KERNELLOOP_REAL_MIN_MAX(double, double, double)
KERNELLOOP_REAL_MIN_MAX(double, float, double)
KERNELLOOP_REAL_MIN_MAX(double, double, float)

#if !__GLIBC_PREREQ(2, 42)
inline double rsqrt(const double a) { return 1.0 / sqrt(a); }
inline float rsqrtf(const float a) { return static_cast<float>(rsqrt(static_cast<double>(a))); }
#endif
inline float rsqrt(const float a) { return rsqrtf(a); }
