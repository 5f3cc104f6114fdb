import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(16, 24, 3, padding=1, dtype=torch.float16)

    def forward(self, x):
        return torch.nn.functional.max_pool2d(torch.relu(self.conv(x)), 2)


def get_inputs():
    return [torch.randn(2, 16, 10, 15, dtype=torch.float16)]


def get_init_inputs():
    return []
