import torch


class Model(torch.nn.Module):
    def forward(self, x, skip):
        return torch.sigmoid(x * 1.702) * x + skip


def get_inputs():
    return [torch.randn(64, 1000), torch.randn(64, 1000)]


def get_init_inputs():
    return []
