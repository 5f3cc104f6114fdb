import torch


class Model(torch.nn.Module):
    def forward(self, x):
        for _ in range(8):
            x = 0.9 * x + 0.1 * torch.randn_like(x)
        return x


def get_inputs():
    return [torch.randn(10_000)]


def get_init_inputs():
    return []
