"""Uses the package that was made of paced.py, under torch's tracers. Its reference cannot be traced: it sleeps."""

import mine
import torch
from fast_paced import accelerate, usage
from fast_paced.kernels.Slow import layers

model, x = accelerate(mine.get_model()), torch.randn(5, 8)
with torch.no_grad():
    model(x)
    for traced in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
        torch.export.export(model, (x,)).module(),
    ):
        before = usage(model).kernel_calls
        torch.testing.assert_close(traced(x), torch.tanh(2 * x))
        assert usage(model).kernel_calls == before + 1, usage(model)

    # As Hugging Face's `kernels` swaps a layer in.
    other = mine.get_model()
    other[0].forward = layers.Slow.forward.__get__(other[0])
    assert all(other(x).equal(torch.tanh(2 * x)) for _ in range(3)) and usage(other).kernel_calls == 2
