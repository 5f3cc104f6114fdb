// Built once for each toolchain. It makes real pybind11 functions from descriptions given at run time,
// so conversions, overloads, docstrings and error messages are those of a stock build.

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <alloca.h>
#include <kernelloop/binding.h>

namespace py = pybind11;

namespace kernelloop::binding {

struct Type {
  const char* name;
  size_t caster_bytes;
  void (*construct)(void* caster);
  void (*destroy)(void* caster);
  // The converted value, which lives in the caster, or null.
  void* (*load)(void* caster, py::handle source, bool convert);
  py::handle (*cast)(const void* value);
};

struct Call {
  const Function& function;
  py::object result;
};

namespace {

template <class T>
struct Slot {
  void* load(py::handle source, bool convert) {
    return caster.load(source, convert) ? &py::detail::cast_op<T&>(caster) : nullptr;
  }

  py::detail::make_caster<T> caster;
};

// A tuple's caster holds only the parts.
template <class... T>
struct Slot<std::tuple<T...>> {
  void* load(py::handle source, bool convert) {
    if (!caster.load(source, convert)) return nullptr;
    value = py::detail::cast_op<std::tuple<T...>>(caster);
    return &value;
  }

  py::detail::make_caster<std::tuple<T...>> caster;
  std::tuple<T...> value;
};

template <class T>
const Type* describe() {
  using Caster = py::detail::make_caster<T>;
  static constexpr auto name = Caster::name;
  static const Type type{
      name.text,
      sizeof(Slot<T>),
      [](void* memory) { new (memory) Slot<T>(); },
      [](void* memory) { static_cast<Slot<T>*>(memory)->~Slot(); },
      [](void* memory, py::handle source, bool convert) -> void* {
        return static_cast<Slot<T>*>(memory)->load(source, convert);
      },
      [](const void* value) { return Caster::cast(*static_cast<const T*>(value), py::return_value_policy::copy, {}); },
  };
  return &type;
}

py::object to_python(const Type* type, const void* value) {
  return type ? py::reinterpret_steal<py::object>(type->cast(value)) : py::none();
}

struct Casters {
  ~Casters() {
    while (count--) function.parameters[count]->destroy(memory[count]);
  }

  const Function& function;
  void** memory;
  size_t count = 0;
};

void invoke_with_torch_errors(void** arguments, Call& call) {
  HANDLE_TH_ERRORS
  call.function.invoke(call.function.target, arguments, call);
  END_HANDLE_TH_ERRORS_PYBIND
}

py::handle dispatch(py::detail::function_call& from_python) {
  const auto& function = *static_cast<const Function*>(from_python.func.data[0]);
  const size_t arity = function.parameters.size();
  auto** arguments = static_cast<void**>(alloca(2 * arity * sizeof(void*)));
  Casters casters{function, arguments + arity};
  for (size_t i = 0; i < arity; ++i) {
    const Type& type = *function.parameters[i];
    casters.memory[i] = alloca(type.caster_bytes);
    type.construct(casters.memory[i]);
    ++casters.count;
    arguments[i] = type.load(casters.memory[i], from_python.args[i], from_python.args_convert[i]);
    if (!arguments[i]) return PYBIND11_TRY_NEXT_OVERLOAD;
  }
  Call call{function, py::none()};
  if (function.torch_errors) {
    invoke_with_torch_errors(arguments, call);
  } else {
    function.invoke(function.target, arguments, call);
  }
  return call.result.release();
}

std::string join(const std::vector<const Type*>& types, const char* before, const char* after) {
  std::string text;
  for (const Type* type : types) text.append(text.empty() ? "" : ", ").append(before).append(type->name).append(after);
  return text;
}

std::string signature(const Function& function) {
  std::string results = join(function.results, "", "");
  if (function.returns == Returns::nothing) results = "None";
  if (function.returns == Returns::tuple) results = "tuple[" + results + "]";
  return "(" + join(function.parameters, "{", "}") + ") -> " + results;
}

// Does at run time what cpp_function::initialize does with templates.
struct DescribedFunction : py::cpp_function {
  DescribedFunction(py::handle module, const char* name, const Function& function) {
    auto record = make_function_record();
    record->data[0] = new Function(function);
    record->free_data = [](py::detail::function_record* own) { delete static_cast<Function*>(own->data[0]); };
    record->impl = &dispatch;
    record->nargs_pos = static_cast<std::uint16_t>(function.parameters.size());
    const py::object overloads = py::getattr(module, name, py::none());
    annotate(*record, py::name(name), py::scope(module), py::sibling(overloads));
    if (function.doc) annotate(*record, function.doc);
    for (const Keyword& keyword : function.keywords) {
      if (keyword.has_default) {
        annotate(*record, py::arg(keyword.name) = to_python(keyword.value.type, keyword.value.data.get()));
      } else {
        annotate(*record, py::arg(keyword.name));
      }
    }
    const std::type_info* const no_classes[] = {nullptr};
    initialize_generic(std::move(record), signature(function).c_str(), no_classes, function.parameters.size());
  }

  template <class... Extra>
  static void annotate(py::detail::function_record& record, const Extra&... extra) {
    py::detail::process_attributes<Extra...>::init(extra..., &record);
  }
};

}  // namespace

#define KERNELLOOP_DEFINE(...) template <> const Type* type_of<__VA_ARGS__>() { return describe<__VA_ARGS__>(); }
KERNELLOOP_BOUND_TYPES(KERNELLOOP_DEFINE)

void* create_module(const char* name, void (*fill)(void* module)) {
  try {
    py::detail::get_internals();
    auto module = py::module_::create_extension_module(name, nullptr, new PyModuleDef());
    fill(module.ptr());
    return module.ptr();
  }
  PYBIND11_CATCH_INIT_EXCEPTIONS
  return nullptr;
}

void define(void* module, const char* name, const Function& function) {
  const py::handle owner(static_cast<PyObject*>(module));
  owner.attr(name) = DescribedFunction(owner, name, function);
}

void set_attribute(void* module, const char* name, const Value& value) {
  py::handle(static_cast<PyObject*>(module)).attr(name) = to_python(value.type, value.data.get());
}

void finish(Call& call, const void* const* results) {
  const auto& types = call.function.results;
  if (call.function.returns == Returns::one) {
    call.result = to_python(types[0], results[0]);
    return;
  }
  py::tuple parts(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    py::object part = to_python(types[i], results[i]);
    if (!part) {
      call.result = py::object();
      return;
    }
    parts[i] = std::move(part);
  }
  call.result = std::move(parts);
}

}  // namespace kernelloop::binding
