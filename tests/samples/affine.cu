#include <torch/extension.h>

__global__ void affine(const float* x, const float* weight, float shift, float* out, int count, int width) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = x[i] * weight[i % width] + shift;
}

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, double shift) {
    auto out = torch::empty_like(x);
    int count = x.numel();
    affine<<<(count + 255) / 256, 256>>>(
        x.data_ptr<float>(), weight.data_ptr<float>(), shift, out.data_ptr<float>(), count, weight.numel());
    return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("forward", &forward, "x * weight + shift");
}
