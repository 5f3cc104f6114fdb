Tensor norm_kernel(Tensor x, Maybe residual, int64_t kind, Maybe weight, Maybe bias, double eps, double offset) {
  const int64_t width = x.size(-1), rows = x.numel() / width;
  TORCH_CHECK((!weight || weight->numel() == width) && (!bias || bias->numel() == width), "a weight does not fit");
  Tensor out = torch::empty(x.sizes(), x.options());
  by_type(x, [&](auto type) {
    using T = decltype(type);
    const RowNorm<T> norm{kind, data_of<T>(weight), data_of<T>(bias), float(eps), float(offset)};
    const T *from = x.data_ptr<T>(), *added = data_of<T>(residual);
    T* to = out.data_ptr<T>();
    at::parallel_for(0, rows, 32768 / width + 1, [&](int64_t first, int64_t end) {
      std::vector<float> row(width);
      for (int64_t r = first; r < end; ++r) {
        load_row(from + r * width, norm, width, row.data(), added ? added + r * width : nullptr);
        for (int64_t i = 0; i < width; ++i) to[r * width + i] = T(row[i]);
      }
    });
  });
  return out;
}
