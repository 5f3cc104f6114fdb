// What the operators' C++ kernels share. cpu_extension.py puts this before them.
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <vector>

using torch::Tensor;
using Maybe = std::optional<Tensor>;

template <typename Body>
static void by_type(const Tensor& x, Body body) {
  switch (x.scalar_type()) {
    case at::kFloat: return body(float());
    case at::kHalf: return body(at::Half());
    case at::kBFloat16: return body(at::BFloat16());
    default: TORCH_CHECK(false, "these kernels take fp32, fp16 or bf16");
  }
}

template <typename T>
static T* data_of(const Maybe& tensor) {
  return tensor ? tensor->data_ptr<T>() : nullptr;
}

template <typename T>
static float dot(const float* x, const T* y, int64_t count) {
  // Several vectors of sums, so that no addition waits for the one before.
  constexpr int WIDTH = 32;
  float sums[WIDTH] = {}, total = 0;
  int64_t i = 0;
  for (; i + WIDTH <= count; i += WIDTH) {
#pragma omp simd
    for (int lane = 0; lane < WIDTH; ++lane) sums[lane] += x[i + lane] * float(y[i + lane]);
  }
#pragma omp simd reduction(+ : total)
  for (int lane = 0; lane < WIDTH; ++lane) total += sums[lane];
  for (; i < count; ++i) total += x[i] * float(y[i]);
  return total;
}

// `kind` is 0 for no norm, 1 for RMS norm and 2 for layer norm.
template <typename T>
struct RowNorm {
  int64_t kind;
  const T *weight, *bias;
  float eps, offset;
};

// Widens a row to fp32, adds another if there is one, and normalises it.
template <typename T>
static void load_row(const T* from, const RowNorm<T>& norm, int64_t width, float* to, const T* added = nullptr) {
  for (int64_t i = 0; i < width; ++i) to[i] = float(from[i]);
  for (int64_t i = 0; added && i < width; ++i) to[i] += float(added[i]);
  if (!norm.kind) return;
  if (norm.kind == 2) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < width; ++i) sum += to[i];
    const float mean = sum / width;
    for (int64_t i = 0; i < width; ++i) to[i] -= mean;
  }
  const float scale = 1 / std::sqrt(dot(to, to, width) / width + norm.eps);
  for (int64_t i = 0; i < width; ++i) to[i] *= norm.weight ? scale * (float(norm.weight[i]) + norm.offset) : scale;
  for (int64_t i = 0; norm.bias && i < width; ++i) to[i] += float(norm.bias[i]);
}

// `kind` is the place in activations.py.
static float activate(float x, int64_t kind) {
  switch (kind) {
    case 1: return x / (1 + std::exp(-x));
    case 2: return 0.5f * x * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
    case 3: return 0.5f * x * (1 + std::erf(x * 0.7071067812f));
    case 4: return x < 0 ? 0 : x;
    case 5: return x < 0 ? 0 : x * x;
    case 6: return x / (1 + std::exp(-1.702f * x));
    default: return x;
  }
}

// A weight of [out_features, in_features]. One of its strides is 1.
template <typename T>
struct Matrix {
  const T* data;
  int64_t in_features, stride_n, stride_k;
};

template <int TERMS, typename T>
static void add_terms(const float* factors, const T* from, int64_t stride, int64_t count, float* to) {
#pragma omp simd
  for (int64_t n = 0; n < count; ++n) {
    float sum = 0;
#pragma GCC unroll 16
    for (int i = 0; i < TERMS; ++i) sum += factors[i] * float(from[i * stride + n]);
    to[n] += sum;
  }
}

// Fills sums[row * count + n] for the output features from `first` on. The weight is read once for all rows.
template <typename T>
static void gemv(const float* x, int64_t rows, const Matrix<T>& weight, int64_t first, int64_t count, float* sums) {
  const int64_t width = weight.in_features;
  if (weight.stride_k == 1) {
    for (int64_t n = 0; n < count; ++n) {
      const T* from = weight.data + (first + n) * weight.stride_n;
      for (int64_t r = 0; r < rows; ++r) sums[r * count + n] = dot(x + r * width, from, width);
    }
    return;
  }
  // Several of the weight's lines in memory are read side by side, which keeps more loads in flight. Summing them
  // first also keeps the rounding error of a long sum small.
  constexpr int64_t TERMS = 16;
  std::fill_n(sums, rows * count, 0.0f);
  for (int64_t k = 0; k < width; k += TERMS) {
    for (int64_t r = 0; r < rows; ++r) {
      const T* from = weight.data + k * weight.stride_k + first;
      const float* factors = x + r * width + k;
      float* to = sums + r * count;
      if (k + TERMS <= width) {
        add_terms<TERMS>(factors, from, weight.stride_k, count, to);
      } else {
        for (int64_t i = 0; k + i < width; ++i) add_terms<1>(factors + i, from + i * weight.stride_k, 0, count, to);
      }
    }
  }
}
