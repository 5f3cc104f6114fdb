"""Compiled code must give each draw the numbers that the model gives it."""

import pytest
import torch
import torch.nn.functional as F
from kernelloop.runtime.draw_order import stream_options


def noisy(z):
    """Inductor fuses the first line with the last, which then wants the later draws before the earlier ones."""
    shifted = z + 1
    first, dropped = torch.randn(z.shape), F.dropout(z, 0.5)
    product = first @ dropped.T
    return shifted, product, (shifted * torch.rand_like(z) + torch.empty_like(z).normal_()).sin()


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_a_fusion_does_not_move_a_draw(trains):
    def backend(graph, inputs):
        return torch._inductor.compile(graph, inputs, stream_options(trains=trains))

    z = torch.randn(16, 8, requires_grad=trains)
    results = [
        (torch.manual_seed(0), call(z), torch.rand(1))[1:] for call in (noisy, torch.compile(noisy, backend=backend))
    ]
    torch.testing.assert_close(*results)
