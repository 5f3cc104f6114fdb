Tensor linear_kernel(Tensor x, std::vector<Tensor> weights, std::vector<Maybe> biases, int64_t norm_kind,
                     Maybe norm_weight, Maybe norm_bias, double eps, double offset, int64_t activation, bool gated,
                     Maybe residual) {
  const int64_t width = x.size(-1), rows = x.numel() / width;
  std::vector<int64_t> starts{0}, shape = x.sizes().vec();
  for (size_t part = 0; part < (gated ? 1 : weights.size()); ++part) starts.push_back(starts.back() + weights[part].size(0));
  const int64_t columns = shape.back() = starts.back();
  TORCH_CHECK(!residual || residual->numel() == rows * columns, "the residual does not fit the output");
  Tensor out = torch::empty(shape, x.options());
  by_type(x, [&](auto type) {
    using T = decltype(type);
    const RowNorm<T> norm{norm_kind, data_of<T>(norm_weight), data_of<T>(norm_bias), float(eps), float(offset)};
    std::vector<float> wide(rows * width);
    for (int64_t r = 0; r < rows; ++r) load_row(x.data_ptr<T>() + r * width, norm, width, &wide[r * width]);
    std::vector<Matrix<T>> matrices;
    std::vector<const T*> shifts;
    for (size_t part = 0; part < weights.size(); ++part) {
      matrices.push_back({weights[part].data_ptr<T>(), width, weights[part].stride(0), weights[part].stride(1)});
      shifts.push_back(data_of<T>(biases[part]));
    }
    auto layer = [&](size_t part, int64_t first, int64_t count) {
      std::vector<float> sums(rows * count);
      gemv(wide.data(), rows, matrices[part], first, count, sums.data());
      for (int64_t r = 0; shifts[part] && r < rows; ++r) {
        for (int64_t n = 0; n < count; ++n) sums[r * count + n] += float(shifts[part][first + n]);
      }
      return sums;
    };
    const T* added = data_of<T>(residual);
    T* to = out.data_ptr<T>();
    at::parallel_for(0, columns, 65536 / width + 1, [&](int64_t begin, int64_t end) {
      constexpr int64_t MOST_AT_ONCE = 2048;  // So that the sums stay in the cache.
      for (int64_t first = begin, count; first < end; first += count) {
        const size_t part = std::upper_bound(starts.begin(), starts.end(), first) - starts.begin() - 1;
        count = std::min(std::min(end, starts[part + 1]) - first, MOST_AT_ONCE);
        const std::vector<float> sums = layer(part, first - starts[part], count);
        const std::vector<float> ups = gated ? layer(1, first, count) : std::vector<float>();
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t n = 0, i = r * count, at = r * columns + first; n < count; ++n, ++i, ++at) {
            to[at] = T(activate(sums[i], activation) * (gated ? ups[i] : 1) + (added ? float(added[at]) : 0));
          }
        }
      }
    });
  });
  return out;
}
