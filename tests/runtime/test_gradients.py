"""A backward pass that goes to the reference repeats the call as it was made."""

import torch
from kernelloop.runtime.generators import torch_generators
from kernelloop.runtime.gradients import Inventory, Recomputation
from torch import nn


def test_under_its_autocast_and_in_its_mode():
    model, x, results = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh()), torch.randn(4, 8), []
    for is_recomputed in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            recomputation = Recomputation(
                Inventory.of(model.train()), ((x,), {}), torch_generators(None), stateful=False
            )
            output = recomputation.attached_to(model(x)) if is_recomputed else model(x)
        results.append(torch.autograd.grad(output.float().sum(), [*model.eval().parameters()], create_graph=True))
    torch.testing.assert_close(*results, atol=0, rtol=0)
