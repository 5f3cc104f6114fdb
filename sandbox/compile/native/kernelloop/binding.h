// Between a candidate's unit, which has no pybind11, and the prebuilt library that has.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

// What can be an argument or a result. A function with any other type is built with the real pybind11.
#define KERNELLOOP_BOUND_TYPES(X)                                                                     \
  X(at::Tensor) X(std::optional<at::Tensor>) X(std::vector<at::Tensor>)                               \
  X(std::vector<std::optional<at::Tensor>>)                                                           \
  X(bool) X(short) X(int) X(unsigned) X(long) X(unsigned long) X(long long) X(unsigned long long)     \
  X(float) X(double) X(std::string) X(at::Scalar) X(at::ScalarType) X(at::Device) X(at::IntArrayRef)  \
  X(std::vector<int>) X(std::vector<long>) X(std::vector<float>) X(std::vector<double>)               \
  X(std::vector<std::string>) X(std::optional<bool>) X(std::optional<std::string>)                    \
  X(std::optional<int>) X(std::optional<long>) X(std::optional<double>) X(std::optional<at::Generator>) \
  X(std::tuple<int, int>) X(std::tuple<int, int, int>) X(std::tuple<long, long>) X(std::tuple<long, long, long>)

#pragma GCC visibility push(default)
namespace kernelloop::binding {

// pybind11's conversions for one C++ type.
struct Type;
// One call from Python, in progress.
struct Call;

template <class T>
const Type* type_of() {
  static_assert(sizeof(T) == 0, "this type needs the real pybind11");
  return nullptr;
}

#define KERNELLOOP_DECLARE(...) template <> const Type* type_of<__VA_ARGS__>();
KERNELLOOP_BOUND_TYPES(KERNELLOOP_DECLARE)
#undef KERNELLOOP_DECLARE

// None, if it has no type.
struct Value {
  const Type* type = nullptr;
  std::shared_ptr<const void> data;
};

struct Keyword {
  const char* name;
  bool has_default;
  Value value;
};

enum class Returns { nothing, one, tuple };

struct Function {
  void (*target)();
  // Calls the target with the converted arguments, and passes its result to finish().
  void (*invoke)(void (*target)(), void** arguments, Call& call);
  std::vector<const Type*> parameters;
  std::vector<const Type*> results;
  Returns returns;
  // As under torch::wrap_pybind_function: torch's errors and warnings become Python's.
  bool torch_errors;
  const char* doc = nullptr;
  std::vector<Keyword> keywords = {};
};

void* create_module(const char* name, void (*fill)(void* module));
void define(void* module, const char* name, const Function& function);
void set_attribute(void* module, const char* name, const Value& value);
void finish(Call& call, const void* const* results);

}  // namespace kernelloop::binding
#pragma GCC visibility pop
