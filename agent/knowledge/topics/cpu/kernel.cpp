#include <ATen/Parallel.h>

torch::Tensor run(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const int64_t width = x.size(-1);
  const float* __restrict__ from = x.data_ptr<float>();
  float* __restrict__ to = out.data_ptr<float>();
  at::parallel_for(0, x.numel() / width, 32768 / width + 1, [=](int64_t first, int64_t last) {
    for (int64_t row = first * width; row < last * width; row += width) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t at = 0; at < width; ++at) sum += from[row + at] * from[row + at];
      const float scale = 1 / std::sqrt(sum / width + 1e-6f);
      for (int64_t at = 0; at < width; ++at) to[row + at] = from[row + at] * scale;
    }
  });
  return out;
}
