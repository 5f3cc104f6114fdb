// Without the operators, IValue and the JIT's types. A unit includes ATen/ops/NAME.h for each operator that it names.
#pragma once

#define AT_PER_OPERATOR_HEADERS

#include <ATen/Context.h>
#include <ATen/Device.h>
#include <ATen/DeviceGuard.h>
#include <ATen/DimVector.h>
#include <ATen/Dispatch.h>
#include <ATen/Formatting.h>
#include <ATen/ScalarOps.h>
#include <ATen/Tensor.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Logging.h>
