import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(192, 136, bias=False, dtype=torch.float16)

    def forward(self, x):
        return torch.nn.functional.silu(self.linear(x))


def get_inputs():
    return [torch.randn(300, 192, dtype=torch.float16)]


def get_init_inputs():
    return []
