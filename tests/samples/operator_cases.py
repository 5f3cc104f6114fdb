"""Calls of each operator at odd sizes. As a script, it compares one device's kernels with the references in fp64.

python operator_cases.py cpu|cuda DEVICE
"""

import importlib
import sys
from unittest.mock import patch

import torch
from kernelloop.ops.activations import ACTIVATIONS
from kernelloop.ops.attention.reference import AttentionSpec, HeadLayout, Rotary
from kernelloop.ops.convolution.reference import BatchNorm, Geometry
from kernelloop.ops.experts.reference import ExpertWeights
from kernelloop.ops.modulation.reference import Modulation
from kernelloop.ops.norm.reference import Norm
from kernelloop.ops.self_attention.reference import SelfAttentionSpec
from kernelloop.ops.table import OPERATORS
from torch.utils._pytree import tree_map_only

BOUNDS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def norm_cases(new):
    yield (new(3, 37), Norm(new(37), None, 1e-6)), {}
    yield (new(37, 5).T, Norm(new(37), new(37), 0.1, centered=True)), {"residual": new(5, 37)}
    yield (new(2, 1, 64) + 5, Norm(None, None, 1e-5, centered=True)), {}
    yield (new(2, 3, 9), Norm(new(9), None, 1e-6)), {"residual": new(6, 9), "keeps_sum": False}
    # The sum is too large for fp16.
    yield (100 * new(2, 9) + 4e4, Norm(new(9), None, 1e-6)), {"residual": new(2, 9) + 4e4, "keeps_sum": False}
    yield (new(1, 7), Norm(new(7), new(7), 0.5, offset=1.0)), {}


def modulation_cases(new):
    gate, scale, shift = new(3, 1, 3 * 37).chunk(3, -1)
    layer, rms = Norm(None, None, 1e-5, centered=True), Norm(new(37), None, 1e-6)
    yield (new(3, 5, 37), Modulation(layer, scale, shift, 1.0)), {"residual": new(3, 5, 37), "gate": gate}
    yield (new(3, 2, 37), Modulation(rms, scale, None)), {}
    yield (new(3, 37, 4).mT, None), {"residual": new(3, 4, 37), "gate": gate}


def self_attention_cases(new):
    def call(batch, length, size, *, by_head=False, **how):
        starts = (0, size, 2 * size, 3 * size) if by_head else (4 * size, 0, 2 * size, size)
        return new(batch, length, 6 * size), SelfAttentionSpec(2, size, *starts, 0.2, **how)

    places = torch.arange(150, device=new(1).device)
    padded = torch.stack([places < 135, places >= 70, (places < 9) | (places > 140), places < 0])[:, None, None]
    yield call(2, 70, 16), {}
    yield call(4, 150, 10, by_head=True), {"mask": padded}
    yield call(2, 150, 32), {"mask": ((places[:, None] - places).abs() < 40)[None, None]}
    yield call(1, 1, 16), {"mask": padded[:1, ..., :1]}
    ends = torch.tensor([136, 64, 3], device=places.device)[:, None, None, None]
    yield call(3, 136, 16), {"mask": (places[:136] < ends).repeat(1, 1, 136, 1)}
    yield call(1, 136, 16), {"mask": (places[:136] < 70 + places[:136, None] // 3)[None, None]}
    qkv, spec = call(2, 70, 16)
    qkv[..., :32], qkv[..., 64:] = qkv[..., :32] * 9e3, qkv[..., 64:] * 9e3  # Scores of some billions.
    yield (qkv, spec), {}
    yield call(2, 5, 8), {"mask": new(2, 2, 5, 5)}
    yield call(2, 5, 8, is_causal=True), {}


def convolution_cases(new):
    def image(*shape):
        return new(*shape).contiguous(memory_format=torch.channels_last)

    def norm(size):
        return BatchNorm(new(size), new(size).abs() + 0.5, new(size), new(size), 0.1)

    plain, padded = Geometry([1, 1], [0, 0], [1, 1]), Geometry([2, 1], [1, 2], [1, 2])
    after = {"norm": norm(40), "residual": new(2, 40, 5, 7), "activation": "relu"}
    yield (image(2, 48, 5, 7), new(40, 48, 1, 1) / 7, None, plain), after
    yield (image(3, 16, 7, 6), new(8, 16, 3, 2) / 10, new(8), padded), {"activation": "silu"}
    yield (image(2, 32, 5, 4), new(8, 32, 1, 1) / 6, new(8), plain._replace(padding=[1, 0])), {"norm": norm(8)}
    yield (image(2, 32, 5, 4), new(8, 32, 1, 1) / 6, None, plain._replace(stride=[1, 2])), {}
    if new(1).is_cuda:  # Enough blocks for each tile. The interpreter would take minutes.
        for side, features in [(45, 40), (45, 72), (63, 72), (63, 136)]:
            x, weight, same = image(2, 32, side, side), new(features, 32, 3, 3) / 17, plain._replace(padding=[1, 1])
            yield (x, weight, None, same), {"norm": norm(features), "activation": "relu"}
            yield (x, weight[..., :1, :1], None, plain), {"residual": image(2, features, side, side)}
    bare = norm(24)._replace(weight=None, bias=None)
    yield (image(2, 3, 9, 7), new(24, 3, 3, 3) / 5, new(24), padded), {"norm": bare}
    yield (image(1, 16, 4, 4), new(16, 1, 3, 3) / 3, None, plain._replace(groups=16)), {"norm": norm(16)}
    yield (new(1, 16, 4, 4), new(5, 16, 1, 1) / 4, None, plain), {"norm": norm(5)}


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
    yield (new(16, 41), weights(9, 3, 4), [new(9), new(3), new(4)]), {"norm": layer, "counter": counter.clone()}
    yield (new(9, 41), weights(9, 3), [None, None]), {"activation": "gelu"}
    if counter.is_cuda:  # Such widths have tiles of their own, and take the interpreter minutes.
        yield (new(1, 41), weights(8200, 8200), [None, None]), {"norm": rms, "activation": "silu", "gated": True}
        yield (new(1, 1100), weights(32771, width=1100), [None]), {}
        yield (new(2, 41), [new(41, 2051).T / 6], [new(2051)]), {"norm": layer}
    yield (new(2, 1100), [new(1100, 19).T / 33], [None]), {"residual": new(2, 19)}
    yield (new(1, 4100), weights(3, width=4100), [None]), {}
    for name in ("gelu_tanh", "relu"):
        yield (new(2, 8, 41), weights(16), [new(16)]), {"activation": name, "residual": new(16, 16)}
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
    how = {"rotary": rotary(2, 3, 6, True, True), "q_norm": layer, "k_norm": rms, "softcap": 0.8}
    yield call(600, grouped, **how), {"position": torch.tensor(0, device=device), "mask": new(2, 1, 1, 600)}
    # A mask that is the lowest float everywhere gives the mean of the values.
    for length in (5, 1100):
        yield call(length, apart, 1), {"mask": torch.full((1, 1, 1, length + 1), torch.finfo().min, device=device)}
    # One sequence has no hole in its visible part, and the other has one.
    places = torch.arange(1400, device=device)
    ranges = torch.stack([(places >= 130) & (places < 1300), (places != 650) & (places < 1300)])[:, None, None]
    yield call(1400, apart), {"position": torch.tensor(1299, device=device), "mask": ranges}
    yield call(513, cross), {"mask": visible(2, 513, 400) & (torch.arange(513, device=device) > 140)}
    # Scores of some billions. The new token's is the highest in half of the heads.
    for length in (5, 600):
        qkv, keys, values, spec = call(length, apart)
        qkv[..., :40] *= 14e3
        qkv[..., 40:60] = qkv[..., :40].unflatten(-1, (2, 20))[..., :10].flatten(-2)
        yield (qkv, keys * 7e3, values, spec._replace(scale=30.3)), {}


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


def compare(kernels, dtype, device, only=None):
    for number, (name, args, kwargs) in enumerate(each for each in cases(dtype, device) if only in (None, each[0])):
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


def main(kernels, device):
    torch.backends.cudnn.allow_tf32 = False
    is_interpreted = (kernels, device) == ("cuda", "cpu")
    if is_interpreted:
        importlib.import_module("kernelloop.sandbox.runner.triton_interpreter").add_bfloat16()
    for dtype in BOUNDS:
        compare(kernels, dtype, device)
    if is_interpreted:
        with patch("kernelloop.ops.attention.cuda.has_tensor_cores", return_value=False):
            compare(kernels, torch.float32, device, only="attention")
    if kernels == "cuda":  # A split then reads its mask in several pieces.
        with patch("kernelloop.ops.attention.cuda._MOST_SPLITS", 2):
            compare(kernels, torch.float16, device, only="attention")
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
