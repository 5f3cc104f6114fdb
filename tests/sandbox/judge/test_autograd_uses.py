"""Backward kernels that are right as declared, in the other ordinary uses of autograd."""

from typing import get_args

import pytest
from kernelloop.optimizer.packaging.guards import guards_of, unguarded_risks
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import AutogradUse

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(40))

    def forward(self, x):
        return (x * self.weight).softmax(-1)

def get_inputs(): return [torch.randn(24, 40)]
def get_init_inputs(): return []
"""
KERNEL = """
import torch
SCRATCH = {}

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y = (x * w).softmax(-1)
        ctx.save_for_backward(x, w, y.clone())
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        x, w, y = ctx.saved_tensors
        inner = y * (dy - (y.float() * dy).sum(-1, keepdim=True))
        return inner * w, (inner * x).sum(0)

class ModelNew(Model):
    def forward(self, x):
        return Fused.apply(x, self.weight)
"""
LOAD, RETURN = "x, w, y = ctx.saved_tensors", "return inner * w,"
FAULTS = {
    "dense": ("upstream_layouts", LOAD, f"{LOAD}; dy = dy.as_strided(x.shape, x.stride())"),
    "rows by their pitch": ("upstream_layouts", LOAD, f"{LOAD}; dy = dy.as_strided(x.shape, (dy.stride(0), 1))"),
    "pitch of one row": (
        "upstream_layouts",
        LOAD,
        f"{LOAD}; dy = dy.as_strided(x.shape, x.stride()) if dy.stride(1) == 1 else dy",
    ),
    "never expanded": (
        "upstream_layouts",
        LOAD,
        f"{LOAD}; dy = dy.as_strided(x.shape, [step or 1 for step in dy.stride()])",
    ),
    "spends what it saved": ("retained_graph", RETURN, "return y.data.copy_(inner) * w,"),
    "one workspace": ("two_forwards", "y.clone()", "SCRATCH.setdefault(0, torch.empty_like(y)).data.copy_(y)"),
    "asks of the wrong input": ("frozen", RETURN, "return inner * w if ctx.needs_input_grad[1] else None,"),
}


@pytest.fixture
def judged(evaluator, device):
    def judged(source, problem=PROBLEM, **options):
        options = Options(device=device, stop_after="check", backward=True, **options)
        verdict = evaluator.evaluate(problem_from_source("sample", problem), source, options)
        assert verdict.status == "correct", verdict.feedback
        return verdict

    return judged


def warning_of(verdict):
    return next((each.message for each in verdict.warnings if each.code == "fragile_backward"), None)


def serves_gradients(verdict, accept=()):
    return "gradients" in guards_of([verdict], None, accept)[1][0]["held"]


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_sound_kernel_may_refuse_a_second_derivative(judged, precision):
    verdict = judged(KERNEL, precision=precision)
    assert verdict.failed_properties == {"second_derivative"}
    assert warning_of(verdict) is None and not verdict.risks and serves_gradients(verdict)


def test_plain_operators_hold_in_every_use(judged):
    verdict = judged("class ModelNew(Model):\n def forward(self, x): return (x * self.weight).log_softmax(-1).exp()")
    assert {verdict.coverage["default"][use] for use in get_args(AutogradUse)} == {"held"}


def test_a_silently_wrong_second_derivative_is_warned_of_and_bars_nothing(judged):
    verdict = judged(KERNEL.replace("@torch.autograd.function.once_differentiable", ""))
    assert "once_differentiable" in warning_of(verdict) and not verdict.risks


@pytest.mark.parametrize("name", FAULTS)
def test_a_use_that_fails_is_never_served_unasked(judged, name):
    use, right, wrong = FAULTS[name]
    verdict = judged(KERNEL.replace(right, wrong))
    assert verdict.failed_properties == {use, "second_derivative"}
    assert [risk.code for risk in verdict.risks] == ["fragile_backward"]
    is_guarded = use == "frozen"
    assert (not unguarded_risks(verdict), serves_gradients(verdict)) == (is_guarded, is_guarded)
    assert not unguarded_risks(verdict, ["fragile_backward"]) and serves_gradients(verdict, ["fragile_backward"])


def test_a_use_that_was_not_tried_is_not_served(judged):
    verdict = judged(KERNEL)
    verdict.coverage["default"]["two_forwards"] = "untested"
    assert not serves_gradients(verdict)


def test_a_second_derivative_that_the_reference_lacks_is_untested(judged):
    problem = KERNEL.replace("ModelNew(Model)", "Unused") + PROBLEM.replace(
        "(x * self.weight).softmax(-1)", "Fused.apply(x, self.weight)"
    )
    verdict = judged(KERNEL, problem)
    assert verdict.coverage["default"]["second_derivative"] == "untested" and not verdict.risks
