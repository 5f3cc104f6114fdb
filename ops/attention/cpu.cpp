// In the order in which cpu.py lists them.
struct AttentionSizes {
  int64_t heads, query, query_stride, key, value, kv_stride;
  int64_t rotary, adjacent, per_pair;
  int64_t mask_stride, rope_stride, length, place;
};

static void rotate(float* head, const float* cos, const float* sin, const AttentionSizes& s) {
  for (int64_t pair = 0; pair < s.rotary / 2; ++pair) {
    const int64_t i = s.adjacent ? 2 * pair : pair, j = s.adjacent ? i + 1 : i + s.rotary / 2;
    const int64_t at_i = s.per_pair ? pair : i, at_j = s.per_pair ? pair : j;
    const float first = head[i], second = head[j];
    head[i] = first * cos[at_i] - second * sin[at_i];
    head[j] = second * cos[at_j] + first * sin[at_j];
  }
}

std::tuple<Tensor, Tensor, Tensor> attention_kernel(Tensor qkv, Tensor keys, Tensor values, Maybe mask, Maybe cos,
                                                    Maybe sin, std::vector<int64_t> sizes, double scale, double softcap,
                                                    int64_t q_kind, Maybe q_weight, Maybe q_bias, double q_eps,
                                                    double q_offset, int64_t k_kind, Maybe k_weight, Maybe k_bias,
                                                    double k_eps, double k_offset) {
  AttentionSizes s;
  TORCH_CHECK(sizes.size() * sizeof(int64_t) == sizeof s, "the sizes are not those of AttentionSizes");
  std::memcpy(&s, sizes.data(), sizeof s);
  const int64_t batch = keys.size(0), groups = keys.size(1), past = keys.size(2), size = keys.size(3);
  const int64_t length = s.length, per_group = s.heads / groups, width = qkv.size(-1);
  const bool grows = length > past;
  Tensor new_keys = grows ? torch::empty({batch, groups, length, size}, keys.options()) : keys;
  Tensor new_values = grows ? torch::empty({batch, groups, length, size}, keys.options()) : values;
  std::vector<int64_t> shape = qkv.sizes().vec();
  shape.back() = s.heads * size;
  Tensor out = torch::empty(shape, qkv.options());
  const bool* visible = mask && mask->scalar_type() == at::kBool ? mask->data_ptr<bool>() : nullptr;
  const float *shifts = visible ? nullptr : data_of<float>(mask), *cosines = data_of<float>(cos), *sines = data_of<float>(sin);
  by_type(qkv, [&](auto type) {
    using T = decltype(type);
    const RowNorm<T> q_norm{q_kind, data_of<T>(q_weight), data_of<T>(q_bias), float(q_eps), float(q_offset)};
    const RowNorm<T> k_norm{k_kind, data_of<T>(k_weight), data_of<T>(k_bias), float(k_eps), float(k_offset)};
    at::parallel_for(0, batch * groups, 16384 / (length * size + 1) + 1, [&](int64_t first, int64_t end) {
      std::vector<float> head(size), mixed(size), scores(length);
      for (int64_t pair = first; pair < end; ++pair) {
        const int64_t b = pair / groups, group = pair % groups, masked = b * s.mask_stride;
        const T* row = qkv.data_ptr<T>() + b * width;
        T *k = new_keys.data_ptr<T>() + pair * length * size, *v = new_values.data_ptr<T>() + pair * length * size;
        auto load_head = [&](int64_t start, const RowNorm<T>& norm) {
          load_row(row + start, norm, size, head.data());
          if (cosines) rotate(head.data(), cosines + b * s.rope_stride, sines + b * s.rope_stride, s);
        };
        if (grows) {
          std::copy_n(keys.data_ptr<T>() + pair * past * size, past * size, k);
          std::copy_n(values.data_ptr<T>() + pair * past * size, past * size, v);
        }
        if (s.key >= 0) {
          load_head(s.key + group * s.kv_stride, k_norm);
          for (int64_t i = 0; i < size; ++i) k[s.place * size + i] = T(head[i]);
          std::copy_n(row + s.value + group * s.kv_stride, size, v + s.place * size);
        }
        for (int64_t h = 0; h < per_group; ++h) {
          load_head(s.query + group * s.query_stride + h * size, q_norm);
          constexpr float HIDDEN = -std::numeric_limits<float>::infinity();
          float highest = std::numeric_limits<float>::lowest(), total = 0;
          for (int64_t t = 0; t < length; ++t) {
            scores[t] = HIDDEN;
            if (visible && !visible[masked + t]) continue;
            float score = dot(head.data(), k + t * size, size) * scale;
            if (softcap) score = softcap * std::tanh(score / softcap);
            scores[t] = score + (shifts ? shifts[masked + t] : 0);
            highest = std::max(highest, scores[t]);
          }
          std::fill(mixed.begin(), mixed.end(), 0.0f);
          for (int64_t t = 0; t < length; ++t) {
            if (scores[t] == HIDDEN) continue;
            const float share = std::exp(scores[t] - highest);
            total += share;
            for (int64_t i = 0; i < size; ++i) mixed[i] += share * float(v[t * size + i]);
          }
          T* to = out.data_ptr<T>() + (pair * per_group + h) * size;
          for (int64_t i = 0; i < size; ++i) to[i] = T(total == 0 ? 0 : mixed[i] / total);
        }
      }
    });
  });
  return {out, new_keys, new_values};
}
