"""The bound from both sides, for each dtype: another order or a fusion passes, and a fault of a stated size fails."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelloop.problems.compare.elements import worst_error
from kernelloop.problems.compare.oracle import Oracle, Rules
from kernelloop.problems.task import Inputs
from kernelloop.runtime.tensors.kinds import comparable

FP4_EDGES = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
FAULTS = {
    # Of the arithmetic, of the result, and the smallest relative fault that must fail.
    "fp64": (torch.float64, torch.float64, 1e-9),
    "fp32": (torch.float32, torch.float32, 5e-4),
    "complex64": (torch.float32, torch.complex64, 5e-4),
    "fp16": (torch.float16, torch.float16, 1e-2),
    "bf16": (torch.bfloat16, torch.bfloat16, 8e-2),
    "e4m3 from fp32": (torch.float32, torch.float8_e4m3fn, 5e-3),
    "e4m3 from bf16": (torch.bfloat16, torch.float8_e4m3fn, 8e-2),
    "e5m2 from fp16": (torch.float16, torch.float8_e5m2, 2e-2),
    "e8m0 from fp32": (torch.float32, torch.float8_e8m0fnu, 2e-2),
    "fp4 from fp32": (torch.float32, torch.float4_e2m1fn_x2, 2e-2),
    "int8 from fp32": (torch.float32, torch.int8, 5e-3),
    "int8 from bf16": (torch.bfloat16, torch.int8, 8e-2),
}


def stored_as(values, dtype):
    if dtype == torch.float4_e2m1fn_x2:
        codes = torch.bucketize(values.abs(), FP4_EDGES.to(values.dtype)) + 8 * (values < 0)
        return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(dtype)
    if dtype == torch.int8:
        return (values * 16).round().clamp(-127, 127).to(dtype)
    return (values.abs() + 0.01).to(dtype) if dtype == torch.float8_e8m0fnu else values.to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**31), width=st.sampled_from([16, 100, 512]))
def test_rounding_passes_and_a_planted_fault_fails(name, seed, width):
    work, result, fault = FAULTS[name]
    generator = torch.Generator().manual_seed(seed)
    x, w, gate = (torch.randn(shape, generator=generator).to(work) for shape in ((64, width), (width, 64), (64, 64)))
    scale, wide = 1.3 / width**0.5, torch.float64 if work == torch.float64 else torch.float32

    def reference(x, w, gate):
        return stored_as(x @ w * scale * gate.sigmoid(), result)

    def passes(values):
        oracle, inputs = Oracle(reference, torch.device("cpu"), Rules({}, None, 2**32)), Inputs((x, w, gate), {})
        targets = oracle.targets(inputs, 0, oracle.run_native(inputs, 0), "")
        got = {"output": comparable(stored_as(values, result))}
        assert oracle.fp64_refusal is None
        return not worst_error("", got["output"], targets["output"]).wrong or oracle.steps_explain(
            got, targets, thorough=True
        )

    fused = x.to(wide) @ w.to(wide) * (scale / (1 + (-gate.to(wide)).exp()))
    reordered = (x.flip(1) @ w.flip(0)) * (gate.sigmoid() * scale)
    assert passes(fused) and passes(reordered) and not passes(fused * (1 + fault))


@pytest.mark.parametrize(
    ("chosen", "is_right"),
    [([0, 1, 5], True), ([0, 2, 3], True), ([0, 3, 4], True), ([0, 1, 6], False), ([1, 2, 3], False)],
)
def test_a_router_may_choose_any_of_several_experts_that_nearly_tie(chosen, is_right):
    """In every row at once, which chance alone would never meet."""
    scores = torch.tensor([3, 1.9141, 1.9063, 1.9063, 1.8984, 1.8906, 1.7]).bfloat16().repeat(64, 1)
    inputs = Inputs((scores, torch.randn(7, 32, generator=torch.Generator().manual_seed(0))), {})

    def reference(scores, experts):
        return experts[(scores * 1.01).topk(3).indices].sum(1)

    oracle = Oracle(reference, torch.device("cpu"), Rules({}, None, 2**32))
    targets = oracle.targets(inputs, 0, oracle.run_native(inputs, 0), "")
    got = {"output": inputs.args[1][chosen].sum(0).repeat(64, 1)}
    assert oracle.steps_explain(got, targets, thorough=False) == is_right


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("chosen", [[0, 1, 3], [0, 1, 4], [0, 2, 3]])
def test_one_token_may_take_any_outcome_of_a_tie_among_several_but_not_half_of_one(chosen, seed):
    scores = torch.tensor([[3, 1.9141, 1.9063, 1.8984, 1.8906, 1.2, 1.0]]).bfloat16()
    experts = torch.randn(7, 1024, generator=torch.Generator().manual_seed(seed)).bfloat16()

    def reference(scores, experts):
        return experts[(scores * 1.001).topk(3).indices].mean(1)

    oracle, inputs = Oracle(reference, torch.device("cpu"), Rules({}, None, 2**32)), Inputs((scores, experts), {})
    targets = oracle.targets(inputs, seed, oracle.run_native(inputs, seed), "")
    right = experts[chosen].mean(0, keepdim=True)
    mixed = right.where(torch.arange(1024) % 2 == 0, experts[:3].mean(0))
    assert oracle.steps_explain({"output": right}, targets, thorough=True)
    assert not oracle.steps_explain({"output": mixed}, targets, thorough=True)
