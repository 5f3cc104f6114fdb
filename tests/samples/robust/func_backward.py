import torch
from func_forward import forward_fn


class AutogradFunction(torch.autograd.Function):
    backward_fn = None

    @staticmethod
    def forward(ctx, x, weight, shift):
        ctx.save_for_backward(x, weight)
        return forward_fn(x, weight, shift)

    @staticmethod
    def backward(ctx, upstream):
        return *AutogradFunction.backward_fn(upstream, *ctx.saved_tensors), None


class Model(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x, fn=forward_fn):
        return fn(x, self.weight, 0.5)


def get_inputs(rows=4, width=8):
    return [torch.randn(rows, width, requires_grad=True)]


input_names = ["x"]
