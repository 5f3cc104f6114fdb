// Philox4x32-10, and the conversions from its bits that torch's CUDA kernels use. Include <kernelloop/rng.cuh>.
//
// Every rounding is spelled out, so that --use_fast_math and -fmad=false change no bit. The functions also compile
// for the host, where the hardware's approximate sine, cosine and logarithm are replaced by exact ones.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define KERNELLOOP_INLINE __host__ __device__ __forceinline__
#else
#define KERNELLOOP_INLINE inline
#endif

namespace kernelloop {

template <typename T>
struct Four {
  T values[4];
  KERNELLOOP_INLINE T operator[](int i) const {
    // Indexing by a variable would move the array from registers to local memory.
    return i < 2 ? (i == 0 ? values[0] : values[1]) : (i == 2 ? values[2] : values[3]);
  }
};

namespace detail {

using Bits = Four<uint32_t>;

KERNELLOOP_INLINE Bits philox(uint64_t seed, uint64_t thread, uint64_t counter) {
  uint32_t a = uint32_t(counter), b = uint32_t(counter >> 32), c = uint32_t(thread), d = uint32_t(thread >> 32);
  uint32_t key_low = uint32_t(seed), key_high = uint32_t(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * a, second = uint64_t(0xCD9E8D57u) * c;
    a = uint32_t(second >> 32) ^ b ^ key_low;
    c = uint32_t(first >> 32) ^ d ^ key_high;
    b = uint32_t(second);
    d = uint32_t(first);
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

#ifdef __CUDA_ARCH__
// CUDA's logf for a normal, positive x. Calling logf would get the approximate __logf under --use_fast_math.
__device__ __forceinline__ float accurate_log(float x) {
  const int exponent = (__float_as_int(x) - 0x3F2AAAAB) & int(0xFF800000u);
  const float m = __fadd_rn(__int_as_float(__float_as_int(x) - exponent), -1.0f);
  float series = __fmaf_rn(-0.130188569f, m, 0.140846103f);
  series = __fmaf_rn(series, m, -0.121486276f);
  series = __fmaf_rn(series, m, 0.139806107f);
  series = __fmaf_rn(series, m, -0.166842356f);
  series = __fmaf_rn(series, m, 0.200122997f);
  series = __fmaf_rn(series, m, -0.249996692f);
  series = __fmaf_rn(series, m, 0.333331823f);
  series = __fmaf_rn(series, m, -0.5f);
  return __fmaf_rn(float(exponent >> 23), 0.693147182f, __fmaf_rn(__fmul_rn(m, series), m, m));
}
__device__ __forceinline__ float quick_log(float x) { return __logf(x); }
__device__ __forceinline__ float exact_sqrt(float x) { return __fsqrt_rn(x); }
__device__ __forceinline__ float wave(float angle, bool cosine) { return cosine ? __cosf(angle) : __sinf(angle); }
__device__ __forceinline__ double wave(double half_turns, bool cosine) {
  double sin_value, cos_value;
  ::sincospi(half_turns, &sin_value, &cos_value);
  return cosine ? cos_value : sin_value;
}
#else
KERNELLOOP_INLINE float accurate_log(float x) { return ::logf(x); }
KERNELLOOP_INLINE float quick_log(float x) { return ::logf(x); }
KERNELLOOP_INLINE float exact_sqrt(float x) { return ::sqrtf(x); }
KERNELLOOP_INLINE float wave(float angle, bool cosine) { return cosine ? ::cosf(angle) : ::sinf(angle); }
KERNELLOOP_INLINE double wave(double half_turns, bool cosine) {
  return cosine ? ::cos(M_PI * half_turns) : ::sin(M_PI * half_turns);
}
#endif

// How one block of 128 bits becomes `lanes` numbers of a precision. `uniform` lies in (0, 1].
template <typename Real>
struct Convert;

template <>
struct Convert<float> {
  static constexpr int lanes = 4;
  static constexpr float unit = 1.0f / 4294967296.0f;

  static KERNELLOOP_INLINE float uniform(Bits bits, int lane) { return ::fmaf(float(bits[lane]), unit, unit / 2); }

  static KERNELLOOP_INLINE float normal(Bits bits, int lane) {
    constexpr float turn = unit * 6.2831855f;
    const float radius = exact_sqrt(-2.0f * accurate_log(uniform(bits, lane & 2)));
    const float angle = ::fmaf(float(bits[lane | 1]), turn, turn / 2);
    // Adding zero turns -0 into +0, as torch's `* std + mean` does.
    return ::fmaf(wave(angle, lane & 1), radius, 0.0f);
  }

  static KERNELLOOP_INLINE float exponential(Bits bits, int lane) {
    constexpr float half_epsilon = 1.0f / 16777216.0f;
    const float u = uniform(bits, lane);
    return u >= 1.0f - half_epsilon ? half_epsilon : -quick_log(u);
  }
};

template <>
struct Convert<double> {
  static constexpr int lanes = 2;
  static constexpr double unit = 1.0 / 9007199254740992.0;

  static KERNELLOOP_INLINE double mantissa(Bits bits, int lane) {
    return double(uint64_t(bits[2 * lane]) ^ (uint64_t(bits[2 * lane + 1]) << 21));
  }

  static KERNELLOOP_INLINE double uniform(Bits bits, int lane) { return ::fma(mantissa(bits, lane), unit, unit / 2); }

  static KERNELLOOP_INLINE double normal(Bits bits, int lane) {
    const double radius = ::sqrt(-2.0 * ::log(uniform(bits, 0)));
    return ::fma(wave(::fma(mantissa(bits, 1), 2 * unit, unit), lane == 1), radius, 0.0);
  }

  static KERNELLOOP_INLINE double exponential(Bits bits, int lane) {
    const double u = uniform(bits, lane);
    return u >= 1.0 - unit ? unit : -::log(u);
  }
};

}  // namespace detail
}  // namespace kernelloop
