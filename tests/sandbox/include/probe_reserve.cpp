// The header's host functions, for ctypes. A tensor arrives as the address of its TensorImpl.
#include <kernelloop/rng.cuh>

using namespace kernelloop;

static at::Tensor borrow(c10::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

extern "C" {
void probe_draws(Draws* out, int64_t numel, int64_t calls, c10::TensorImpl* like) {
  *out = reserve_draws(numel, calls, borrow(like).scalar_type());
}
void probe_double(DoubleDraws* out, int64_t numel, int64_t calls) { *out = reserve_double_draws(numel, calls); }
void probe_bernoulli(BernoulliDraws* out, int64_t numel, int64_t calls) { *out = reserve_bernoulli(numel, calls); }
void probe_dropout(DropoutMask* out, c10::TensorImpl* x, double p, int64_t calls) {
  *out = reserve_dropout(borrow(x), p, calls);
}
void probe_repeat(int64_t passes, Draws* draws, DropoutMask* mask) { repeat(passes, *draws, *mask); }
}
