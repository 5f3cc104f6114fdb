from pathlib import Path

from torch.utils.cpp_extension import load

twice = load("twice_cuda", [str(Path(__file__).with_name(name)) for name in ("binding.cpp", "kernel.cu")]).twice
