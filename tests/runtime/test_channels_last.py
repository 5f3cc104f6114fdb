import pytest
import torch
from kernelloop.runtime.channels_last import with_channels_last


@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_a_view_that_suits_only_some_sizes(batch):
    def forward(x):
        return convolution(x).view(-1, 6, 6)

    convolution, x = torch.nn.Conv2d(3, 4, 3), torch.randn(batch, 3, 8, 8)
    torch.testing.assert_close(with_channels_last(forward, (x,), {}), forward(x))
