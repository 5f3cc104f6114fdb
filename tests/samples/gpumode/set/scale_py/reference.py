import torch
from task import Config
from utils import mismatch


def generate_input(size, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    x, gain = torch.randn(2, size, generator=generator, device=device)
    return Config(gain.clone(), torch.float32), x.clone(), torch.empty(size, device=device)


def ref_kernel(data):
    config, x, out = data
    out[...] = (x * config.gain).to(config.dtype)
    return out


def check_implementation(data, output):
    return mismatch(output, ref_kernel(data))
