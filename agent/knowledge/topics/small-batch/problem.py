import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Linear(500, 250, bias=False)
        self.up = torch.nn.Linear(500, 250, bias=False)

    def forward(self, x):
        return torch.nn.functional.silu(self.gate(x)) * self.up(x)


def get_inputs():
    return [torch.randn(1, 500)]


def get_init_inputs():
    return []
