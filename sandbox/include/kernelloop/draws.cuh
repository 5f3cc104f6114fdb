// Where torch's CUDA kernels find each element's random bits. Include <kernelloop/rng.cuh>.
//
// These types are small and plain: pass them to a kernel by value. `element` counts a tensor's elements in memory
// order, and `call` counts the successive torch calls that one reservation stands for.
#pragma once

#include "philox.cuh"

namespace kernelloop {

// A reserved stretch of the generator's stream. Offsets are in torch's unit, four to a Philox block.
struct Stretch {
  uint64_t seed;
  uint64_t offset;
  // During graph capture the seed and a base offset are in device memory, which torch fills before each replay.
  const int64_t* captured_seed;
  const int64_t* captured_offset;
  uint64_t call_length;

  KERNELLOOP_INLINE detail::Bits bits(int64_t call, uint64_t thread, uint64_t block) const {
    uint64_t key = seed, start = offset + call * call_length;
    if (captured_seed) {
      key = *captured_seed;
      start += *captured_offset;
    }
    return detail::philox(key, thread, start / 4 + block);
  }
};

namespace detail {

// The number of threads that torch launches for a tensor, on a GPU that holds `resident_threads` at once.
inline uint32_t grid_threads(int64_t numel, int64_t resident_threads) {
  const int64_t wanted = numel < 1 ? 256 : (numel + 255) / 256 * 256;
  return uint32_t(wanted < resident_threads ? wanted : resident_threads);
}

// The Philox blocks that each thread of one launch is given.
KERNELLOOP_INLINE uint64_t launch_blocks(int64_t numel, uint32_t per_block) {
  return (numel + per_block - 1) / per_block;
}

// A tensor over 2 GiB is halved until its pieces fit 32-bit byte offsets, and each piece is launched by itself.
// The pieces at one depth have only two sizes, so counting them needs no recursion.
KERNELLOOP_INLINE uint64_t piece_blocks(int64_t numel, int64_t piece_limit, uint32_t per_block) {
  uint64_t total = 0, small = 1, large = 0;  // Pieces of `numel` elements, and of one more.
  while (numel >= piece_limit) {
    if (numel == piece_limit) {
      total += small * launch_blocks(numel, per_block);
      small = 0;
    }
    if (numel % 2 == 0) {
      small = 2 * small + large;
    } else {
      large = small + 2 * large;
    }
    numel /= 2;
  }
  return total + small * launch_blocks(numel, per_block) + large * launch_blocks(numel + 1, per_block);
}

}  // namespace detail

// Successive calls of torch.rand, randn, exponential_ or bernoulli_(p) on tensors of one size, in any mix.
// For float16 and bfloat16, round the returned value to that type.
template <typename Real>
struct BasicDraws {
  using Convert = detail::Convert<Real>;

  Stretch stretch;
  int64_t numel;
  int64_t piece_limit;
  uint32_t stride;     // The distance between the elements that share a Philox block.
  Real rounds_to_one;  // From here up a uniform value would be stored as 1, and torch stores 0.

  KERNELLOOP_INLINE Real rand(int64_t element, int64_t call = 0) const {
    const Source source = locate(element, call);
    return below_one(Convert::uniform(source.bits, source.lane));
  }

  KERNELLOOP_INLINE Real randn(int64_t element, int64_t call = 0) const {
    const Source source = locate(element, call);
    return Convert::normal(source.bits, source.lane);
  }

  // exponential_(1), which is also what torch.multinomial draws for one sample: argmax(probabilities / this).
  KERNELLOOP_INLINE Real exponential(int64_t element, int64_t call = 0) const {
    const Source source = locate(element, call);
    return Convert::exponential(source.bits, source.lane);
  }

  // bernoulli_(p) with a Python number p. For a tensor of probabilities, see BernoulliDraws.
  KERNELLOOP_INLINE bool bernoulli(Real p, int64_t element, int64_t call = 0) const {
    const Source source = locate(element, call);
    return Convert::uniform(source.bits, source.lane) < p;
  }

  // Four elements for the price of one. Groups 0 to groups() - 1 cover the tensor, and group g holds the elements
  // first_of(g) + k * stride for k = 0 to 3. Skip those from numel up.
  KERNELLOOP_INLINE int64_t groups() const { return detail::launch_blocks(numel, 4 * stride) * stride; }
  KERNELLOOP_INLINE int64_t first_of(int64_t group) const { return group + group / stride * 3 * stride; }

  KERNELLOOP_INLINE Four<Real> rand4(int64_t group, int64_t call = 0) const {
    const Four<Real> u = convert_group<false>(group, call);
    return {{below_one(u[0]), below_one(u[1]), below_one(u[2]), below_one(u[3])}};
  }

  KERNELLOOP_INLINE Four<Real> randn4(int64_t group, int64_t call = 0) const {
    return convert_group<true>(group, call);
  }

  // How far one call moves the generator. Before it splits a tensor, torch reserves for the whole and uses none of it.
  uint64_t length() const {
    const uint32_t per_block = stride * Convert::lanes;
    const uint64_t pieces = numel > piece_limit ? detail::piece_blocks(numel, piece_limit, per_block) : 0;
    return 4 * (detail::launch_blocks(numel, per_block) + pieces);
  }

 private:
  struct Source {
    detail::Bits bits;
    int lane;
  };

  KERNELLOOP_INLINE Real below_one(Real u) const { return u >= rounds_to_one ? Real(0) : u; }

  KERNELLOOP_INLINE Source locate(int64_t element, int64_t call) const {
    uint64_t skipped = 0;
    if (numel > piece_limit) {
      const uint32_t per_block = stride * Convert::lanes;
      skipped = detail::launch_blocks(numel, per_block);
      for (int64_t size = numel; size > piece_limit;) {
        const int64_t half = size / 2;
        if (element < half) {
          size = half;
        } else {
          skipped += detail::piece_blocks(half, piece_limit, per_block);
          element -= half;
          size -= half;
        }
      }
    }
    const uint32_t turn = uint32_t(element) / stride, thread = uint32_t(element) - turn * stride;
    return {stretch.bits(call, thread, skipped + turn / Convert::lanes), int(turn % Convert::lanes)};
  }

  template <bool Normal>
  static KERNELLOOP_INLINE Real convert(detail::Bits bits, int lane) {
    return Normal ? Convert::normal(bits, lane) : Convert::uniform(bits, lane);
  }

  template <bool Normal>
  KERNELLOOP_INLINE Four<Real> convert_group(int64_t group, int64_t call) const {
    Four<Real> result;
    if (Convert::lanes == 4 && numel <= piece_limit) {
      const detail::Bits bits = stretch.bits(call, uint32_t(group) % stride, uint32_t(group) / stride);
      for (int k = 0; k < 4; ++k) result.values[k] = convert<Normal>(bits, k);
      return result;
    }
    for (int k = 0; k < 4; ++k) {
      const Source source = locate(first_of(group) + int64_t(k) * stride, call);
      result.values[k] = convert<Normal>(source.bits, source.lane);
    }
    return result;
  }
};

using Draws = BasicDraws<float>;
using DoubleDraws = BasicDraws<double>;

// Successive calls of torch.bernoulli(probabilities), for probabilities of any floating type.
struct BernoulliDraws {
  Stretch stretch;
  int64_t numel;

  template <typename Real>
  KERNELLOOP_INLINE bool bernoulli(Real p, int64_t element, int64_t call = 0) const {
    return detail::Convert<float>::uniform(stretch.bits(call, element / 4, 0), element % 4) <= p;
  }

  uint64_t length() const { return numel > 0 ? 12 : 0; }
};

// Successive calls of F.dropout(x, p). Its output is x * keep(element) * scale.
struct DropoutMask {
  Stretch stretch;
  int64_t numel;
  uint32_t threads;
  int width_log2;  // Torch's kernel takes 1, 2, 4 or 8 neighbouring elements at a time.
  float keep_below;
  float scale;
  bool draws;  // With p = 0 or 1, nothing is drawn.

  KERNELLOOP_INLINE bool keep(int64_t element, int64_t call = 0) const {
    const Source source = locate(element, call);
    return kept(source.bits, source.lane);
  }

  // The elements `first` to `first + 3`. It costs one element's time where `first` and numel are multiples of 4.
  KERNELLOOP_INLINE Four<bool> keep4(int64_t first, int64_t call = 0) const {
    if (width_log2 < 2 || first % 4 != 0) {
      return {{keep(first, call), keep(first + 1, call), keep(first + 2, call), keep(first + 3, call)}};
    }
    const detail::Bits bits = locate(first, call).bits;
    return {{kept(bits, 0), kept(bits, 1), kept(bits, 2), kept(bits, 3)}};
  }

  uint64_t length() const { return draws ? 4 * detail::launch_blocks(numel, 4 * threads) : 0; }

 private:
  struct Source {
    detail::Bits bits;
    int lane;
  };

  KERNELLOOP_INLINE bool kept(detail::Bits bits, int lane) const {
    return detail::Convert<float>::uniform(bits, lane) < keep_below;
  }

  KERNELLOOP_INLINE Source locate(int64_t element, int64_t call) const {
    const uint64_t chunk = uint64_t(element) >> width_log2;
    const uint64_t turn = chunk / threads, thread = chunk - turn * threads;
    // One at a time, a thread uses a block over four turns. Otherwise each turn starts a new block.
    const uint64_t per_turn = width_log2 == 0 ? 1 : width_log2 == 3 ? 8 : 4;
    const uint64_t position = turn * per_turn + (element - (chunk << width_log2));
    return {stretch.bits(call, thread, position / 4), int(position % 4)};
  }
};

}  // namespace kernelloop
