import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(24, 1, 1, dtype=torch.float16))

    def forward(self, x):
        return torch.softmax(x * self.scale, dim=1)


def get_inputs():
    return [torch.randn(2, 24, 12, 30, dtype=torch.float16)]


def get_init_inputs():
    return []
