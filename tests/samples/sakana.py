import torch


def module_fn(x, weight, shift):
    return x * weight + shift


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x, fn=module_fn):
        return fn(x, self.weight, 0.5)


rows, width = 16, 48


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return [width]
