import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return 0.5 * (x + x.roll(1, dims=1))


def get_inputs():
    return [torch.randn(4096, 1024)]


def get_init_inputs():
    return []
