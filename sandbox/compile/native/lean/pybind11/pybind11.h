// The common spellings of a PYBIND11_MODULE block. The work is done by the real pybind11, in binding.cpp.
#pragma once

#include <kernelloop/binding.h>

#include <tuple>
#include <type_traits>
#include <utility>

namespace kernelloop::binding {

struct none {};

template <class T>
Value value_of(const T& value) {
  if constexpr (std::is_same_v<T, none> || std::is_same_v<T, std::nullopt_t>) {
    return {};
  } else if constexpr (std::is_same_v<std::decay_t<const T>, const char*>) {
    return value_of(std::string(value));
  } else {
    return {type_of<T>(), std::make_shared<T>(value)};
  }
}

struct arg {
  explicit arg(const char* name) : keyword{name, false, {}} {}

  template <class T>
  arg operator=(const T& value) const {
    arg result = *this;
    result.keyword.has_default = true;
    result.keyword.value = value_of(value);
    return result;
  }

  Keyword keyword;
};

template <class R>
struct Result {
  static constexpr Returns returns = Returns::one;
  static std::vector<const Type*> types() { return {type_of<R>()}; }
  static void hand_over(const R& result, Call& call) {
    const void* value = &result;
    finish(call, &value);
  }
};

template <class... R>
struct Result<std::tuple<R...>> {
  static constexpr Returns returns = Returns::tuple;
  static std::vector<const Type*> types() { return {type_of<R>()...}; }
  static void hand_over(const std::tuple<R...>& result, Call& call) { parts(result, call, std::index_sequence_for<R...>()); }

  template <size_t... I>
  static void parts(const std::tuple<R...>& result, Call& call, std::index_sequence<I...>) {
    const void* values[] = {&std::get<I>(result)...};
    finish(call, values);
  }
};

template <>
struct Result<void> {
  static constexpr Returns returns = Returns::nothing;
  static std::vector<const Type*> types() { return {}; }
};

template <class Pointer>
struct Signature;

template <class R, class... A>
struct Signature<R (*)(A...)> {
  using Out = Result<std::decay_t<R>>;
  static constexpr size_t arity = sizeof...(A);

  static Function describe(R (*target)(A...), bool torch_errors) {
    return {reinterpret_cast<void (*)()>(target), &invoke, {type_of<std::decay_t<A>>()...}, Out::types(), Out::returns,
            torch_errors};
  }

  static void invoke(void (*target)(), void** arguments, Call& call) {
    apply(reinterpret_cast<R (*)(A...)>(target), arguments, call, std::index_sequence_for<A...>());
  }

  template <size_t... I>
  static void apply(R (*target)(A...), void** arguments, Call& call, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<R>) {
      target(std::forward<A>(*static_cast<std::decay_t<A>*>(arguments[I]))...);
    } else {
      Out::hand_over(target(std::forward<A>(*static_cast<std::decay_t<A>*>(arguments[I]))...), call);
    }
  }
};

template <class Pointer>
struct Wrapped {
  Pointer target;
};

template <class F>
auto wrap_pybind_function(F&& function) {
  return Wrapped<decltype(+function)>{+function};
}

class module_ {
 public:
  explicit module_(void* handle) : handle_(handle) {}

  // Unary plus turns a function, or a lambda that captures nothing, into a pointer.
  template <class F, class... Extra>
  module_& def(const char* name, F&& function, const Extra&... extra) {
    return add(name, +function, false, extra...);
  }

  template <class Pointer, class... Extra>
  module_& def(const char* name, Wrapped<Pointer>&& function, const Extra&... extra) {
    return add(name, function.target, true, extra...);
  }

  struct Attribute {
    template <class T>
    void operator=(const T& value) const {
      set_attribute(handle, name, value_of(value));
    }

    void* handle;
    const char* name;
  };

  Attribute attr(const char* name) const { return {handle_, name}; }
  Attribute doc() const { return attr("__doc__"); }

 private:
  template <class Pointer, class... Extra>
  module_& add(const char* name, Pointer target, bool torch_errors, const Extra&... extra) {
    constexpr size_t named = (size_t(std::is_same_v<Extra, arg>) + ... + 0);
    static_assert(named == 0 || named == Signature<Pointer>::arity, "name every argument, or none");
    Function function = Signature<Pointer>::describe(target, torch_errors);
    (annotate(function, extra), ...);
    define(handle_, name, function);
    return *this;
  }

  static void annotate(Function& function, const char* doc) { function.doc = doc; }
  static void annotate(Function& function, const arg& named) { function.keywords.push_back(named.keyword); }

  void* handle_;
};

}  // namespace kernelloop::binding

namespace pybind11 {
using kernelloop::binding::arg;
using kernelloop::binding::module_;
using kernelloop::binding::none;
using module = module_;
}  // namespace pybind11

// Two levels, so that a name given as a macro is expanded first.
#define PYBIND11_MODULE(name, variable) KERNELLOOP_MODULE(name, variable)
#define KERNELLOOP_MODULE(name, variable)                                        \
  static void kernelloop_fill_##name(::pybind11::module_&);                      \
  extern "C" __attribute__((visibility("default"))) void* PyInit_##name() {      \
    return ::kernelloop::binding::create_module(#name, [](void* handle) {        \
      ::pybind11::module_ module(handle);                                        \
      kernelloop_fill_##name(module);                                            \
    });                                                                          \
  }                                                                              \
  void kernelloop_fill_##name(::pybind11::module_& variable)
