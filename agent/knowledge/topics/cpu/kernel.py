from pathlib import Path

from torch.utils.cpp_extension import load_inline

SOURCE = Path(__file__).with_name("kernel.cpp").read_text()
extension = load_inline("norm", SOURCE, functions=["run"], extra_cflags=["-O3", "-march=native", "-fopenmp"])


class ModelNew(Model):
    def forward(self, x):
        return extension.run(x.contiguous())
