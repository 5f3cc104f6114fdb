"""Uses the export of scaled_folding.py."""

import warnings

import torch
from fast import accelerate, build, restore, usage
from fast.problem.problem import Model
from torch.fx.experimental.proxy_tensor import make_fx


def call_twice(model, x):
    for _ in range(2):
        torch.testing.assert_close(model(x), Model.forward(model, x), check_stride=True)


build()
x, y = torch.randn(2, 4, 8, 16)
with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    trained = accelerate(Model())
    call_twice(trained, x)
    trained.weight.data += 1
    call_twice(trained, x)
    assert usage(trained) == (0, {"the kernel would miss a change of weights": 4})

    both = torch.nn.Sequential(*(accelerate(Model(), frozen_weights=True) for _ in range(2)))
    for layer in both:
        for given in (x, x[:1], x[:2]):
            call_twice(layer, given)
    assert usage(both).kernel_calls == 2 and sorted(usage(both).reference_calls.values()) == [2, 8]
    assert sum("such inputs" in str(warning.message) for warning in caught) == 1

    def is_served(call):
        """Straight after a call that was, so that the drop-in has only to tell the two apart."""
        both[0](x)
        before = usage(both).kernel_calls
        call()
        return usage(both).kernel_calls > before

    shifted, across = torch.randn(x.numel() + 1)[1:].view_as(x), x.mT.contiguous().mT
    assert is_served(lambda: both[0](y))
    assert not any(is_served(lambda other=other: both[0](other)) for other in (shifted, across, x[:1]))
    assert not is_served(torch.autocast("cpu")(lambda: both[0](x)))
    assert not is_served(torch.enable_grad()(lambda: both[0](x)))
    assert not is_served(lambda: torch.jit.trace(both[0], x, check_trace=False))

    expected = Model.forward(both[1], Model.forward(both[0], y))
    torch.testing.assert_close(make_fx(both)(x)(y), expected)
    program = torch.export.export(both, (x,)).module()
    for traced in (
        program,
        torch.compile(both, fullgraph=True, backend="aot_eager"),
        torch.compile(both, fullgraph=True),
    ):
        served = usage(both).kernel_calls
        torch.testing.assert_close(traced(y), expected, check_stride=True)
        assert usage(both).kernel_calls > served, "The kernel is in the graph."
    program.load_state_dict({name: weight * 0 for name, weight in program.state_dict().items()}, assign=True)
    assert not program(y).any(), "A graph that is given other weights uses them."
    torch.testing.assert_close(torch.vmap(both)(y[None])[0], expected)

    call_twice(both[0], x)
    served = usage(both).kernel_calls
    both[0].factor = 3.0
    call_twice(both[0], x)
    assert usage(both).kernel_calls == served > 2

    assert not any("forward" in vars(layer) for layer in restore(both))
    call_twice(both[1], x)
