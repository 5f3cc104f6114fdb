import random

import pytest
import torch
from kernelloop.optimizer.workload.entries import EntryLog, installed
from kernelloop.runtime.channels_last import with_channels_last


@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_a_view_that_suits_only_some_sizes(batch):
    def forward(x):
        return convolution(x).view(-1, 6, 6)

    convolution, x = torch.nn.Conv2d(3, 4, 3), torch.randn(batch, 3, 8, 8)
    torch.testing.assert_close(with_channels_last(forward, (x,), {}), forward(x))


@pytest.mark.parametrize(
    ("effect", "is_offered"),
    [
        (lambda model: None, True),
        (lambda model: torch.rand(1), False),
        (lambda model: random.random(), False),
        (lambda model: model.calls.add_(1), False),
    ],
    ids=["none", "torch's draw", "Python's draw", "a counter"],
)
@torch.no_grad()
def test_only_a_call_that_can_be_made_twice_is_offered_the_other_order(effect, is_offered):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            effect(self)
            return super().forward(x)

    model = Model(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    model.register_buffer("calls", torch.zeros(1))
    with installed([log := EntryLog(model, "")]):
        model(torch.randn(2, 3, 8, 8))
    assert log.image_calls == [is_offered]
