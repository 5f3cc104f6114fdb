Tensor experts_kernel(Tensor x, Tensor chosen, Tensor shares, Tensor gate, Tensor up, Tensor down, int64_t activation) {
  const int64_t tokens = x.size(0), width = x.size(1), per_token = chosen.size(1), inner = gate.size(1);
  const int64_t* experts = chosen.data_ptr<int64_t>();
  const float* factors = shares.data_ptr<float>();
  Tensor out = torch::empty(x.sizes(), x.options());
  by_type(x, [&](auto type) {
    using T = decltype(type);
    auto exists = [&](int64_t slot) { return experts[slot] >= 0 && experts[slot] < gate.size(0); };
    auto matrix = [&](const Tensor& all, int64_t slot) {
      return Matrix<T>{all.data_ptr<T>() + experts[slot] * all.stride(0), all.size(2), all.stride(1), all.stride(2)};
    };
    std::vector<float> wide(tokens * width), hidden(tokens * per_token * inner);
    load_row(x.data_ptr<T>(), RowNorm<T>{}, tokens * width, wide.data());
    at::parallel_for(0, inner, 16384 / width + 1, [&](int64_t first, int64_t end) {
      std::vector<float> ups(end - first);
      for (int64_t slot = 0; slot < tokens * per_token; ++slot) {
        if (!exists(slot)) continue;
        const float* row = &wide[slot / per_token * width];
        float* to = &hidden[slot * inner + first];
        gemv(row, 1, matrix(gate, slot), first, end - first, to);
        gemv(row, 1, matrix(up, slot), first, end - first, ups.data());
        for (int64_t n = 0; n < end - first; ++n) to[n] = activate(to[n], activation) * ups[n];
      }
    });
    at::parallel_for(0, width, 16384 / inner + 1, [&](int64_t first, int64_t end) {
      std::vector<float> one(end - first), mixed(end - first);
      for (int64_t token = 0; token < tokens; ++token) {
        std::fill(mixed.begin(), mixed.end(), 0.0f);
        for (int64_t slot = token * per_token; slot < (token + 1) * per_token; ++slot) {
          if (!exists(slot)) continue;
          gemv(&hidden[slot * inner], 1, matrix(down, slot), first, end - first, one.data());
          for (int64_t n = 0; n < end - first; ++n) mixed[n] += factors[slot] * one[n];
        }
        T* to = out.data_ptr<T>() + token * width + first;
        for (int64_t n = 0; n < end - first; ++n) to[n] = T(mixed[n]);
      }
    });
  });
  return out;
}
