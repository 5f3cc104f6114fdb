#include <algorithm>
#include <cmath>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int TILE = VECTORS * LANES;
typedef float Lanes __attribute__((vector_size(LANES * sizeof(float))));

// One coordinate of TILE chains. Chains are independent, so each vector lane takes one.
union Coordinate {
  Lanes vectors[VECTORS];
  float chains[TILE];
};

// The noise has one row for each coordinate, `noise_stride` apart.
static void sweep_tile(Coordinate* tile, int count, int dim, const float* precision, const float* mu,
                       const float* noise, int64_t noise_stride) {
  for (int i = 0; i < dim; ++i) {
    const float* row = precision + int64_t(i) * dim;
    tile[i] = Coordinate{};  // A coordinate has no part in its own conditional mean.
    Lanes sums[VECTORS] = {};
    for (int j = 0; j < dim; ++j) {
      for (int v = 0; v < VECTORS; ++v) sums[v] += row[j] * tile[j].vectors[v];
    }
    const float variance = 1.0f / row[i], deviation = std::sqrt(variance);
    for (int v = 0; v < VECTORS; ++v) tile[i].vectors[v] = mu[i] - variance * sums[v];
    for (int c = 0; c < count; ++c) tile[i].chains[c] += deviation * noise[i * noise_stride + c];
  }
}

torch::Tensor sweep(torch::Tensor x, torch::Tensor precision, torch::Tensor mu) {
  x = x.contiguous();
  const int64_t chains = x.size(0);
  const int dim = x.size(1);

  // One draw for each coordinate, as in the reference. A single large draw gives the same numbers only at some sizes.
  torch::Tensor noise = torch::empty({dim, chains}, x.options());
  for (int i = 0; i < dim; ++i) noise.select(0, i).normal_();

  torch::Tensor out = torch::empty_like(x);
  std::vector<Coordinate> tile(dim);
  for (int64_t first = 0; first < chains; first += TILE) {
    const int count = std::min<int64_t>(TILE, chains - first);
    const float* from = x.data_ptr<float>() + first * dim;
    float* to = out.data_ptr<float>() + first * dim;
    for (int c = 0; c < count; ++c) {
      for (int i = 0; i < dim; ++i) tile[i].chains[c] = from[c * dim + i];
    }
    sweep_tile(tile.data(), count, dim, precision.data_ptr<float>(), mu.data_ptr<float>(),
               noise.data_ptr<float>() + first, chains);
    for (int c = 0; c < count; ++c) {
      for (int i = 0; i < dim; ++i) to[c * dim + i] = tile[i].chains[c];
    }
  }
  return out;
}
