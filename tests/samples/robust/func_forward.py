import torch


def forward_fn(x, weight, shift):
    return x * weight + shift


class Model(torch.nn.Module):
    def __init__(self, width=8, shift=0.5):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))
        self.shift = shift

    def forward(self, x, fn=forward_fn):
        return fn(x, self.weight, self.shift)


def get_inputs(rows=4, width=8):
    return [torch.randn(rows, width)]


input_names = ["x"]
