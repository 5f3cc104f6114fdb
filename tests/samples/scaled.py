import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16))
        self.factor = 2.0

    def forward(self, x):
        return x * (self.weight * self.factor)


def get_inputs():
    return [torch.randn(4, 8, 16)]


def get_init_inputs():
    return []
