from pathlib import Path

from torch.utils.cpp_extension import load_inline

SOURCE = Path(__file__).with_name("kernel.cu").read_text()
extension = load_inline("smooth", "torch::Tensor run(torch::Tensor x);", SOURCE, functions=["run"])


class ModelNew(Model):
    def forward(self, x):
        return extension.run(x.contiguous())
