import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return (x.t() + 1).contiguous()


def get_inputs():
    return [torch.randn(1000, 3000)]


def get_init_inputs():
    return []
