// What torch::empty and the other factories need of autograd.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd {

using Variable = at::Tensor;

// In a namespace of its own, so that it links beside a unit that has the real one.
inline namespace lean {

// A factory's result is new and unshared, so there is no history to detach it from.
inline Variable make_variable(at::Tensor fresh, bool requires_grad = false) {
  if (requires_grad) fresh.set_requires_grad(true);
  return fresh;
}

}  // namespace lean
}  // namespace torch::autograd
