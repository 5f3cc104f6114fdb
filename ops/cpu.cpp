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

// Widens a row, and normalises it if there is a weight.
template <typename T>
static void load_row(const T* from, const T* weight, float eps, float offset, int64_t width, float* to) {
  for (int64_t i = 0; i < width; ++i) to[i] = float(from[i]);
  if (!weight) return;
  const float scale = 1 / std::sqrt(dot(to, to, width) / width + eps);
  for (int64_t i = 0; i < width; ++i) to[i] *= scale * (float(weight[i]) + offset);
}

static float activate(float x, int64_t kind) {
  if (kind == 1) return x / (1 + std::exp(-x));
  if (kind == 2) return 0.5f * x * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
  return 0.5f * x * (1 + std::erf(x * 0.7071067812f));
}

// With a residual, the sum is normalised, and returned too.
std::vector<Tensor> rms_norm(Tensor x, Maybe residual, Tensor weight, double eps, double offset) {
  const Tensor total = residual ? x.add(*residual) : x;
  const int64_t width = x.size(-1), rows = x.numel() / width;
  Tensor out = torch::empty(x.sizes(), x.options());
  by_type(x, [&](auto type) {
    using T = decltype(type);
    const T *from = total.data_ptr<T>(), *scales = weight.data_ptr<T>();
    T* to = out.data_ptr<T>();
    at::parallel_for(0, rows, 32768 / width + 1, [&](int64_t first, int64_t end) {
      std::vector<float> row(width);
      for (int64_t r = first; r < end; ++r) {
        load_row(from + r * width, scales, eps, offset, width, row.data());
        for (int64_t i = 0; i < width; ++i) to[r * width + i] = T(row[i]);
      }
    });
  });
  return {out, total};
}

// A few rows times each weight, which is read once.
Tensor project(Tensor x, std::vector<Tensor> weights, std::vector<Maybe> biases, Maybe norm, double eps, double offset,
               int64_t activation, Maybe residual, Maybe counter) {
  const int64_t width = x.size(-1), rows = x.numel() / width;
  std::vector<int64_t> ends, shape = x.sizes().vec();
  for (const Tensor& weight : weights) {
    TORCH_CHECK(weight.size(1) == width, "a weight does not fit the input");
    ends.push_back((ends.empty() ? 0 : ends.back()) + weight.size(0));
  }
  const int64_t columns = shape.back() = activation ? ends[0] : ends.back();
  Tensor out = torch::empty(shape, x.options());
  by_type(x, [&](auto type) {
    using T = decltype(type);
    std::vector<float> wide(rows * width);
    for (int64_t r = 0; r < rows; ++r) {
      load_row(x.data_ptr<T>() + r * width, data_of<T>(norm), eps, offset, width, &wide[r * width]);
    }
    std::vector<const T*> matrices, shifts;
    for (size_t part = 0; part < weights.size(); ++part) {
      matrices.push_back(weights[part].data_ptr<T>());
      shifts.push_back(data_of<T>(biases[part]));
    }
    auto product = [&](size_t part, int64_t line, int64_t r) {
      return dot(&wide[r * width], matrices[part] + line * width, width) + (shifts[part] ? float(shifts[part][line]) : 0);
    };
    const T* added = data_of<T>(residual);
    T* to = out.data_ptr<T>();
    at::parallel_for(0, columns, 65536 / width + 1, [&](int64_t first, int64_t end) {
      for (int64_t column = first; column < end; ++column) {
        const size_t part = std::upper_bound(ends.begin(), ends.end(), column) - ends.begin();
        for (int64_t r = 0; r < rows; ++r) {
          float value = product(part, column - (part ? ends[part - 1] : 0), r);
          if (activation) value = activate(value, activation) * product(1, column, r);
          to[r * columns + column] = T(value + (added ? float(added[r * columns + column]) : 0));
        }
      }
    });
  });
  if (counter) counter->add_(1);
  return out;
}

template <typename T>
static void rotate(float* head, const T* cos, const T* sin, int64_t size) {
  for (int64_t i = 0, j = size / 2; j < size; ++i, ++j) {
    const float first = head[i], second = head[j];
    head[i] = first * float(cos[i]) - second * float(sin[i]);
    head[j] = second * float(cos[j]) + first * float(sin[j]);
  }
}

// One new token. With a `position` the cache is written there. Without one, longer copies of it are returned.
std::tuple<Tensor, Tensor, Tensor> attend(Tensor qkv, Tensor cos, Tensor sin, Tensor keys, Tensor values, Maybe position,
                                          Maybe mask, Maybe q_norm, Maybe k_norm, double eps, double offset,
                                          double scale) {
  const int64_t batch = keys.size(0), groups = keys.size(1), past = keys.size(2), size = keys.size(3);
  const int64_t heads = qkv.size(-1) / size - 2 * groups, length = past + !position;
  const int64_t place = position ? position->item<int64_t>() : past;
  TORCH_CHECK(place >= 0 && place < length, "the cache is full");
  TORCH_CHECK(qkv.size(0) == batch && (!mask || mask->size(-1) >= length), "the cache does not fit the call");
  Tensor new_keys = position ? keys : torch::empty({batch, groups, length, size}, keys.options());
  Tensor new_values = position ? values : torch::empty({batch, groups, length, size}, keys.options());
  Tensor out = torch::empty({batch, 1, heads * size}, qkv.options());
  const bool* allowed = mask && mask->scalar_type() == at::kBool ? mask->data_ptr<bool>() : nullptr;
  by_type(qkv, [&](auto type) {
    using T = decltype(type);
    const T* shifts = allowed ? nullptr : data_of<T>(mask);
    at::parallel_for(0, batch * groups, 16384 / (length * size) + 1, [&](int64_t first, int64_t end) {
      std::vector<float> head(size), mixed(size), scores(length);
      for (int64_t pair = first; pair < end; ++pair) {
        const int64_t b = pair / groups, group = pair % groups, turn = cos.size(0) > 1 ? b * size : 0;
        const int64_t masked = mask && mask->size(0) > 1 ? b * mask->size(-1) : 0;
        const T *row = qkv.data_ptr<T>() + b * qkv.size(-1), *c = cos.data_ptr<T>() + turn, *s = sin.data_ptr<T>() + turn;
        T *k = new_keys.data_ptr<T>() + pair * length * size, *v = new_values.data_ptr<T>() + pair * length * size;
        if (!position) {
          std::copy_n(keys.data_ptr<T>() + pair * past * size, past * size, k);
          std::copy_n(values.data_ptr<T>() + pair * past * size, past * size, v);
        }
        load_row(row + (heads + group) * size, data_of<T>(k_norm), eps, offset, size, head.data());
        rotate(head.data(), c, s, size);
        for (int64_t i = 0; i < size; ++i) k[place * size + i] = T(head[i]);
        std::copy_n(row + (heads + groups + group) * size, size, v + place * size);

        for (int64_t h = group * heads / groups; h < (group + 1) * heads / groups; ++h) {
          load_row(row + h * size, data_of<T>(q_norm), eps, offset, size, head.data());
          rotate(head.data(), c, s, size);
          constexpr float NEVER = -std::numeric_limits<float>::infinity();
          float highest = std::numeric_limits<float>::lowest(), total = 0;
          for (int64_t t = 0; t < length; ++t) {
            const float shift = shifts ? float(shifts[masked + t]) : 0;
            scores[t] = allowed && !allowed[masked + t] ? NEVER : dot(head.data(), k + t * size, size) * scale + shift;
            highest = std::max(highest, scores[t]);
          }
          std::fill(mixed.begin(), mixed.end(), 0.0f);
          for (int64_t t = 0; t < length; ++t) {
            if (scores[t] == NEVER) continue;
            const float share = std::exp(scores[t] - highest);
            total += share;
            for (int64_t i = 0; i < size; ++i) mixed[i] += share * float(v[t * size + i]);
          }
          T* to = out.data_ptr<T>() + (b * heads + h) * size;
          for (int64_t i = 0; i < size; ++i) to[i] = T(total == 0 ? 0 : mixed[i] / total);
        }
      }
    });
  });
  return {out, new_keys, new_values};
}
