"""Calls of each operator at odd sizes. As a script, it compares one device's kernels with the references in fp64.

python operator_cases.py cpu|cuda DEVICE
"""

import importlib
import sys

import torch
from kernelloop.ops.activations import ACTIVATIONS
from kernelloop.ops.attention.reference import AttentionSpec, HeadLayout, Rotary
from kernelloop.ops.experts.reference import ExpertWeights
from kernelloop.ops.norm.reference import Norm
from kernelloop.ops.table import OPERATORS
from torch.utils._pytree import tree_map_only

BOUNDS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def norm_cases(new):
    yield (new(3, 37), Norm(new(37), None, 1e-6)), {}
    yield (new(37, 5).T, Norm(new(37), new(37), 0.1, centered=True)), {"residual": new(5, 37)}
    yield (new(2, 1, 64) + 5, Norm(None, None, 1e-5, centered=True)), {}
    yield (new(1, 7), Norm(new(7), new(7), 0.5, offset=1.0)), {}


def linear_cases(new):
    def weights(*sizes, width=41):
        return [new(size, width) / width**0.5 for size in sizes]

    rms, layer = Norm(new(41), None, 1e-6, offset=1.0), Norm(new(41), new(41), 1e-5, centered=True)
    yield (new(2, 1, 41), weights(9, 3, 5), [new(9), None, new(5)]), {"norm": rms}
    yield (new(3, 41) + 2, weights(7, 7), [new(7), new(7)]), {"norm": layer, "activation": "silu", "gated": True}
    counter = torch.tensor(5, device=new(1).device)
    yield (new(1, 2100), weights(5, width=2100), [None]), {"residual": new(1, 5), "counter": counter}
    columns = new(300, 38) / 17
    yield (new(2, 300), [columns.T[19:], columns.T[:19]], [None, None]), {"activation": "gelu", "gated": True}
    yield (new(2, 41), [new(41, 21).T / 6], [new(21)]), {"norm": layer._replace(weight=None, centered=False)}
    yield (new(3, 5, 41), weights(6, 6), [None, new(6)]), {"norm": rms, "gated": True, "residual": new(15, 6)}
    for name in ACTIVATIONS:
        yield (2 * new(1, 41), weights(6), [None]), {"activation": name}


def attention_cases(new):
    device = new(1).device

    def call(length, layout, batch=2, **how):
        width = (layout.heads + 4 * (layout.key >= 0)) * 10
        return new(batch, 1, width), *(new(batch, 2, length, 10) for _ in "kv"), AttentionSpec(layout, 0.3, **how)

    def rotary(rows, width, *form):
        angles = new(rows, 1, width)
        return Rotary(angles.cos(), angles.sin(), *form)

    def visible(rows, length, until):
        mask = (torch.rand(rows, 1, 1, length) < 0.7) & (torch.arange(length) <= until)
        mask[..., until] = True
        return mask.to(device)

    apart, grouped, cross = HeadLayout(4, 0, 20, 40, 60, 10), HeadLayout(4, 0, 40, 20, 30, 40), HeadLayout(2, 0, 10)
    rms, layer = Norm(new(10), None, 1e-6), Norm(new(10), new(10), 1e-5, centered=True)
    yield call(5, apart, rotary=rotary(1, 10, 10)), {}
    yield call(0, apart), {}
    yield call(7, grouped, rotary=rotary(2, 3, 6, True, True), q_norm=layer, k_norm=rms), {"mask": new(2, 1, 1, 9)}
    yield call(3, cross, softcap=0.8, rotary=rotary(2, 2, 4, False, True)), {"mask": visible(1, 3, 2)}
    static = {"position": torch.tensor(4, device=device), "mask": visible(2, 9, 4)}
    yield call(9, apart, rotary=rotary(2, 8, 8, True), q_norm=rms, softcap=50.0), static
    # These are split.
    yield call(1100, apart, 1), {"mask": visible(1, 1101, 1100)}
    yield call(1600, apart, 1), {"position": torch.tensor([700], device=device), "mask": visible(1, 1600, 700)}


def experts_cases(new):
    chosen = torch.tensor([[4, 0], [1, 4], [5, 2]], device=new(1).device)  # There is no expert 5.
    both = new(5, 14, 19) / 4
    yield (new(3, 19), chosen, new(3, 2), ExpertWeights(both[:, :7], both[:, 7:], new(5, 19, 7) / 3), "silu"), {}
    columns = ExpertWeights((new(5, 19, 7) / 4).mT, (new(5, 19, 7) / 4).mT, (new(5, 7, 19) / 3).mT)
    yield (new(1, 19), chosen[:1].int(), new(1, 2).float(), columns, "gelu_tanh"), {}


def cases(dtype, device):
    """Every operator of the table needs its own."""
    torch.manual_seed(0)
    for name in OPERATORS:
        for args, kwargs in globals()[f"{name}_cases"](lambda *shape: torch.randn(shape).to(device, dtype)):
            yield name, args, kwargs


def function(name, file):
    return getattr(importlib.import_module(f"kernelloop.ops.{name}.{file}"), name)


def wide(nested):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x.clone(), nested)


def tensors_of(nested):
    return [x for x in torch.utils._pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]


def main(kernels, device):
    # Triton's interpreter rounds bf16 toward zero.
    for dtype in [*BOUNDS][: 2 if (kernels, device) == ("cuda", "cpu") else 3]:
        for number, (name, args, kwargs) in enumerate(cases(dtype, device)):
            twin = wide((args, kwargs))
            wanted, got = function(name, "reference")(*twin[0], **twin[1]), function(name, kernels)(*args, **kwargs)
            assert {each.dtype for each in tensors_of(got)} == {dtype}
            torch.testing.assert_close(
                tensors_of(wide((got, args, kwargs))),
                tensors_of((wanted, twin)),
                atol=BOUNDS[dtype],
                rtol=BOUNDS[dtype],
                msg=lambda text: f"{name}, case {number}, {dtype}: {text}",  # noqa: B023
            )
    # A token for which a static cache has no place gives no numbers.
    for name, args, kwargs in cases(torch.float32, device):
        if "position" in kwargs:
            kwargs["position"].fill_(args[1].shape[2])
            try:
                assert function(name, kernels)(*args, **kwargs)[0].isnan().all()
            except IndexError:
                assert kernels == "cpu"


if __name__ == "__main__":
    main(*sys.argv[1:])
