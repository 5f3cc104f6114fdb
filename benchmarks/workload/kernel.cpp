#include <cmath>

static void silu_VARIANT(const float* x, float* out, int n, float scale) {
  for (int i = 0; i < n; ++i) {
    const float v = x[i] * scale;
    out[i] = v / (1.0f + expf(-v));
  }
}

torch::Tensor run_VARIANT(torch::Tensor x, double scale) {
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  auto out = torch::empty_like(x);
  silu_VARIANT(x.data_ptr<float>(), out.data_ptr<float>(), x.numel(), scale);
  return out;
}
