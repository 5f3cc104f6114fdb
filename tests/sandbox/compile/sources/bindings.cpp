// Every kind of argument, result and failure that the binding library handles.
#include <torch/extension.h>

torch::Tensor same(torch::Tensor x) { return x; }
torch::Tensor& add_in_place(torch::Tensor& x, double amount) { return x.add_(amount); }
void nothing() {}
double numbers(int a, int64_t b, float c, double d, bool e, size_t f) { return a + b + c + d + e + f; }
std::string text(const std::string& word) { return word + "!"; }
int64_t lists(std::vector<int64_t> a, at::IntArrayRef b, std::vector<torch::Tensor> c) { return a.size() + b.size() + c.size(); }
std::vector<std::optional<torch::Tensor>> holes(std::vector<std::optional<torch::Tensor>> x) { return x; }
std::optional<torch::Tensor> maybe(c10::optional<torch::Tensor> x, std::optional<int64_t> n) { return n ? x : std::nullopt; }
std::tuple<torch::Tensor, int, std::string> several(torch::Tensor x) { return {torch::cat({x, x}), 2, "two"}; }
int area(std::tuple<int, int> size) { return std::get<0>(size) * std::get<1>(size); }
torch::Tensor undefined() { return {}; }

torch::Tensor make(at::ScalarType dtype, at::Device device, bool grad) {
  return torch::ones({2}, torch::dtype(dtype).device(device).requires_grad(grad));
}

void fail(int how) {
  TORCH_CHECK(how != 0, "plain ", how);
  TORCH_CHECK_VALUE(how != 1, "value");
  TORCH_CHECK_INDEX(how != 2, "index");
  if (how == 3) throw std::invalid_argument("standard");
  if (how == 4) throw 4;
  TORCH_WARN("careful");
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "A module";
  m.attr("LIMIT") = 3;
  m.def("same", torch::wrap_pybind_function(same), "same");
  m.def("add_in_place", &add_in_place).def("nothing", nothing);
  m.def("numbers", torch::wrap_pybind_function(numbers));
  m.def("text", &text, "With a default", py::arg("word") = "hello");
  m.def("lists", &lists);
  m.def("holes", holes);
  m.def("maybe", &maybe, py::arg("x") = py::none(), py::arg("n") = 1);
  m.def("several", &several);
  m.def("area", &area);
  m.def("undefined", &undefined);
  m.def("make", &make);
  m.def("fail", torch::wrap_pybind_function(fail));
  m.def("fail_bare", &fail);
  m.def("overloaded", [](double) { return 1; });
  m.def("overloaded", [](int64_t) { return 2; });
}
