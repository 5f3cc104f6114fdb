"""Captures one layer of a model, and later swaps the exported kernel back in."""

import torch
from shop.model import Net

torch.manual_seed(7)
net = Net().eval()
x, tokens, mask = torch.randn(4, 9, 64), torch.randint(50, (4, 9)), torch.rand(4, 9) > 0.3


def capture():
    import kernelloop

    kernelloop.capture(net.mixer, [((x, tokens), {"mask": mask, "scale": 0.5})], "mixer")


@torch.no_grad()
def swap():
    from fast import accelerate

    expected = net(x, tokens, mask)
    net.mixer = accelerate(net.mixer)
    for _ in range(3):
        torch.testing.assert_close(net(x, tokens, mask), expected)
    assert net.mixer.forward.kernel_calls == 2

    # The kernel leaves out dropout, which is right only in the mode that was captured.
    net.train()
    for _ in range(3):
        assert not torch.allclose(net(x, tokens, mask), expected)
    assert net.mixer.forward.kernel_calls == 2
