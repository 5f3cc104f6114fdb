#include <torch/extension.h>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, double shift) {
    return x * weight + shift;
}

std::vector<torch::Tensor> backward(torch::Tensor upstream, torch::Tensor x, torch::Tensor weight) {
    return {upstream * weight, (upstream * x).sum(0)};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("forward", &forward);
    m.def("backward", &backward);
}
