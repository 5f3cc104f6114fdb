"""What a judge keeps between attempts, and what it tells of the problem."""

import threading

import pytest
from kernelloop.agent.brief import Brief
from kernelloop.agent.prompts.rendering import Prompts
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.compile.builder import Builder
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.host.judges import Judge
from kernelloop.sandbox.options import Options

CONVOLUTION = """import torch
class Model(torch.nn.Conv1d):
    def forward(self, x): return super().forward(x).tanh()
def get_inputs(): return [torch.randn(4, 8, 64)]
def get_init_inputs(): return [8, 8, 3]
"""
BUILDS = """import glob, os
from torch.utils.cpp_extension import load_inline
own = load_inline("own", "int number() { return NUMBER; }", functions=["number"])
print("libraries", len(glob.glob(os.path.dirname(own.__file__) + "/../*/own*.so")), "number", own.number())
class ModelNew(Model): ...
"""


def test_a_runner_started_ahead_is_new_and_may_crash(judge, device):
    marks = "print('marked', hasattr(torch, 'mark')); torch.mark = 1; return x + 17"
    candidates = [marks, marks, marks, "os.abort()", marks]
    verdicts = [judge("return x + 17", candidate, device=device) for candidate in candidates]
    assert [verdict.status for verdict in verdicts] == ["correct"] * 3 + ["runtime_error", "correct"]
    assert all(verdict.output.startswith("marked False") for verdict in verdicts if verdict.status == "correct")


def test_a_candidate_cannot_read_the_library_of_the_one_before(evaluator):
    problem, options = problem_from_source("convolution", CONVOLUTION), Options(device="cpu", stop_after="check")
    for number in ("1", "2", "1"):
        verdict = evaluator.evaluate(problem, BUILDS.replace("NUMBER", number), options)
        assert f"libraries 1 number {number}" in verdict.output, verdict.feedback


def test_a_cold_judge_starts_during_the_build_and_outlasts_a_compile_error(evaluator, device, monkeypatch):
    problem = problem_from_source("early", f"{CONVOLUTION}# A problem that no judge has had.\n")
    opened, used, is_open = [], [], threading.Event()
    open_device, run, build = Judge.open_device, Judge.run, Builder.build
    monkeypatch.setattr(Judge, "open_device", lambda x, *rest: (open_device(x, *rest), opened.append(x), is_open.set()))
    monkeypatch.setattr(Judge, "run", lambda x, *rest: used.append(x) or run(x, *rest))
    monkeypatch.setattr(Builder, "build", lambda *args, **kwargs: is_open.wait(60) and build(*args, **kwargs))
    options = Options(device=device if device == "cpu" else "cuda:0", stop_after="check")
    verdicts = [evaluator.evaluate(problem, BUILDS.replace("NUMBER", number), options) for number in ("typo", "1")]
    assert [verdict.status for verdict in verdicts] == ["compile_error", "correct"]
    assert len(opened) == 1 and used == opened


def test_a_judge_that_dies_during_the_build_costs_no_verdict(evaluator, monkeypatch):
    problem, open_device = problem_from_source("lost", f"{CONVOLUTION}# Nor this one.\n"), Judge.open_device
    monkeypatch.setattr(Judge, "open_device", lambda x, *rest: (x._child.process.stop(), open_device(x, *rest)))
    verdict = evaluator.evaluate(problem, BUILDS.replace("NUMBER", "1"), Options(device="cpu", stop_after="check"))
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.parametrize("allow_tf32", [None, False])
def test_a_proposer_is_told_the_operators_and_whether_tf32_passes(evaluator, device, allow_tf32):
    problem, options = problem_from_source("convolution", CONVOLUTION), Options(device=device, allow_tf32=allow_tf32)
    brief = Brief.of(problem, evaluator.describe(problem, options), options)
    text = Prompts().render("problem.md.j2", brief=brief, room=2)
    assert "- aten::tanh" in text
    passes = device == "cuda" and allow_tf32 is None
    assert ("TF32 operands with fp32 sums pass" in text) == passes
    assert ("TF32, fp16 and bf16 operands fail" in text) != passes


@pytest.mark.slow
def test_a_later_judge_knows_the_problem_without_an_audit(device, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_WARM_PROBLEMS", "0")
    source = CONVOLUTION.replace(".tanh()", ".tanh() * 0 + torch.rand(1, device=x.device)")
    problem, options = problem_from_source("noisy", source), Options(device=device)
    started, start_runner = [], Judge._start_runner
    monkeypatch.setattr(Judge, "_start_runner", lambda self, role: started.append(role) or start_runner(self, role))
    right = source.replace("class Model", "class ModelNew")
    with Evaluator() as evaluator:
        first, wrong, last = (
            evaluator.evaluate(problem, candidate, options) for candidate in (right, right.replace("* 0", "* 1"), right)
        )
    assert (first.status, wrong.status, last.status) == ("correct", "incorrect", "correct")
    assert started == ["candidate", "eager", "candidate", "candidate", "eager"]
    assert all("weak_problem" in str(verdict.warnings) for verdict in (first, wrong, last)) and last.speedup


@pytest.mark.gpu
def test_a_verdict_does_not_wait_for_its_runner_to_end_and_the_next_gets_the_same_judge(judge, monkeypatch):
    may_rest, rest, judges = threading.Event(), Judge.rest, []
    monkeypatch.setattr(Judge, "rest", lambda self, hooks: (judges.append(self), may_rest.wait(60), rest(self, hooks)))
    first = judge("return x + 19", "print('called'); return x + 19", device="cuda")
    assert first.status == "correct" and first.output.endswith("called\n")
    assert not any(each.is_whole for each in judges)
    threading.Timer(1, may_rest.set).start()
    assert judge("return x + 19", "os.abort()", device="cuda").code == "crash" and judges == [judges[0]] * 2


def test_a_judge_that_dies_after_its_verdict_costs_no_verdict(judge, device, monkeypatch):
    rest = Judge.rest
    monkeypatch.setattr(Judge, "rest", lambda self, hooks: (self._child.process.stop(), rest(self, hooks)))
    for _ in range(2):
        verdict = judge("return x + 23", "print('called'); return x + 23", device=device)
        assert verdict.status == "correct" and "called" in verdict.output, verdict.feedback
