#pragma once

#include <pybind11/pybind11.h>
#include <torch/cuda.h>
#include <torch/types.h>

// Left empty. Without them, torch::sparse::f would find at::sparse::f, which the real header hides.
namespace torch {
namespace data {}
namespace fft {}
namespace jit {}
namespace mps {}
namespace nested {}
namespace nn {}
namespace optim {}
namespace python {}
namespace sparse {}
namespace special {}
namespace xpu {}

using kernelloop::binding::wrap_pybind_function;
}  // namespace torch

namespace py = pybind11;
