// Writes out what a reservation draws. nvcc makes it a kernel, and g++ a loop over the same code.
#define KERNELLOOP_DEVICE_UNIT
#include <kernelloop/rng.cuh>

using namespace kernelloop;

enum Kind { RAND, RANDN, EXPONENTIAL, BERNOULLI, RAND4, RANDN4, KEEP, KEEP4 };

struct Request {
  int64_t kind, first, count, call;
  double p;
};

template <typename Real>
KERNELLOOP_INLINE void fill_one(BasicDraws<Real> draws, Request r, int64_t i, Real* out) {
  if (r.kind == RAND) out[i] = draws.rand(r.first + i, r.call);
  if (r.kind == RANDN) out[i] = draws.randn(r.first + i, r.call);
  if (r.kind == EXPONENTIAL) out[i] = draws.exponential(r.first + i, r.call);
  if (r.kind == BERNOULLI) out[i] = draws.bernoulli(r.p, r.first + i, r.call);
  if ((r.kind == RAND4 || r.kind == RANDN4) && i < draws.groups()) {
    const Four<Real> values = r.kind == RAND4 ? draws.rand4(i, r.call) : draws.randn4(i, r.call);
    for (int k = 0; k < 4; ++k) {
      const int64_t element = draws.first_of(i) + int64_t(k) * draws.stride;
      if (element < draws.numel) out[element] = values[k];
    }
  }
}

KERNELLOOP_INLINE void fill_one(BernoulliDraws draws, Request r, int64_t i, float* out) {
  out[i] = draws.bernoulli(float(r.p), r.first + i, r.call);
}

KERNELLOOP_INLINE void fill_one(DropoutMask mask, Request r, int64_t i, float* out) {
  out[i] = mask.scale * (r.kind == KEEP ? mask.keep(r.first + i, r.call) : mask.keep4(i / 4 * 4, r.call)[i % 4]);
}

#ifdef __CUDACC__
template <typename Reservation, typename Real>
__global__ void fill_kernel(Reservation reservation, Request r, Real* out) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < r.count) fill_one(reservation, r, i, out);
}

template <typename Reservation, typename Real>
int fill(const Reservation* reservation, Request r, Real* out, void* stream) {
  fill_kernel<<<r.count / 128 + 1, 128, 0, cudaStream_t(stream)>>>(*reservation, r, out);
  return cudaGetLastError();
}
#else
template <typename Reservation, typename Real>
int fill(const Reservation* reservation, Request r, Real* out, void*) {
  for (int64_t i = 0; i < r.count; ++i) fill_one(*reservation, r, i, out);
  return 0;
}

// Reservations on an imagined GPU. They return the length of one call.
template <typename Reservation>
uint64_t place(Reservation* out, Reservation reservation, uint64_t seed, uint64_t offset) {
  reservation.stretch = {seed, offset, nullptr, nullptr, reservation.length()};
  *out = reservation;
  return reservation.length();
}

extern "C" uint64_t place_draws(Draws* out, uint64_t seed, uint64_t offset, int64_t numel, int64_t resident, int64_t limit) {
  return place(out, Draws{{}, numel, limit, detail::grid_threads(numel, resident), 1}, seed, offset);
}

extern "C" uint64_t place_dropout(DropoutMask* out, uint64_t seed, uint64_t offset, int64_t numel, int64_t resident, int64_t log2) {
  return place(out, DropoutMask{{}, numel, detail::grid_threads(numel, resident), int(log2), 0.5f, 1, true}, seed, offset);
}
#endif

extern "C" {
int fill_draws(const Draws* d, const Request* r, float* out, void* stream) { return fill(d, *r, out, stream); }
int fill_double(const DoubleDraws* d, const Request* r, double* out, void* stream) { return fill(d, *r, out, stream); }
int fill_bernoulli(const BernoulliDraws* d, const Request* r, float* out, void* stream) { return fill(d, *r, out, stream); }
int fill_dropout(const DropoutMask* d, const Request* r, float* out, void* stream) { return fill(d, *r, out, stream); }
}
