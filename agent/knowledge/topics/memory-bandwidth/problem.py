import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 0.5 + 1


def get_inputs():
    return [torch.randn(4099, 1023)]


def get_init_inputs():
    return []
