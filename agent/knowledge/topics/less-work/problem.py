import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(512, 2048)

    def forward(self, x):
        return self.linear(x).mean(dim=1, keepdim=True)


def get_inputs():
    return [torch.randn(256, 512)]


def get_init_inputs():
    return []
