import itertools
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from kernelloop.problems.source.catalog import BUILTIN_FOLDER, builtin_names, builtin_problem, starters
from kernelloop.sandbox.options import Options

STARTERS = [(name, starter) for name in builtin_names() for starter in starters(builtin_problem(name))]


def load(name):
    torch.manual_seed(0)
    problem = runpy.run_path(str(BUILTIN_FOLDER / name / "problem.py"))
    return problem, problem["Model"](*problem["get_init_inputs"]())


def on(device):
    return [pytest.param(name, starter, id=name) for name, starter in STARTERS if starter.device == device]


@pytest.mark.parametrize("name", builtin_names())
def test_the_audit_finds_nothing(evaluator, name):
    report = evaluator.describe(builtin_problem(name), Options(device="cpu"))
    assert (report.error, report.warnings) == (None, [])


@pytest.mark.parametrize(("name", "starter"), on("cpu"))
@pytest.mark.parametrize("sizes", [{}, {"batch_size": 1001, "dim": 5}], ids=["default", "ragged"])
def test_cpu_starters_are_correct(evaluator, name, starter, sizes):
    options = Options(device="cpu", stop_after="check", sizes=sizes)
    verdict = evaluator.evaluate(builtin_problem(name), starter.source, options)
    assert (verdict.status, verdict.warnings) == ("correct", []), verdict.feedback


@pytest.mark.nvcc
@pytest.mark.parametrize(("name", "starter"), [each for each in on("cuda") if "cuda_sources" in each.values[1].source])
def test_cuda_starters_compile(evaluator, name, starter):
    verdict = evaluator.prebuild(builtin_problem(name), starter.source, Options(), "9.0")
    assert (verdict.status, [build.ok for build in verdict.builds]) == ("built", [True]), verdict.feedback


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "starter"), on("cuda"))
def test_gpu_starters_are_correct(evaluator, name, starter):
    options = Options(device="cuda", require_custom_kernel=True)
    verdict = evaluator.evaluate(builtin_problem(name), starter.source, options)
    assert verdict.status == "correct", verdict.feedback
    print(name, verdict.time_us, verdict.speedup, verdict.warnings)


def test_window_attention_equals_attention_on_each_sequence_alone():
    problem, model = load("window_attention")
    rng = random.Random(0)
    for lengths in [[0], [0, 70, 0, 1], *(problem["random_shape"](rng)["lengths"] for _ in range(8))]:
        q, k, v, offsets = problem["get_inputs"](lengths=lengths)
        output = model(q, k, v, offsets)
        assert output.shape == q.shape
        for start, end in itertools.pairwise(offsets.tolist()):
            band = torch.ones(end - start, end - start, dtype=torch.bool).triu(-model.window).tril(model.window)
            alone = F.scaled_dot_product_attention(*(x[start:end].transpose(0, 1) for x in (q, k, v)), band)
            torch.testing.assert_close(output[start:end], alone.transpose(0, 1))


def test_top_p_draws_from_the_nucleus_in_proportion():
    problem, _ = load("top_p")
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, 4)
    shares = problem["Model"](0.7, 1.0)(logits).bincount(minlength=4) / 20_000
    assert shares[0] == shares[2] == 0
    assert shares[1] == pytest.approx(0.625, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("spectrum", ["spread", "repeated"])
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda values, q: (values, q), None),
        (lambda values, q: (values, q * torch.randn(q.shape[-1]).sign()), None),
        (lambda values, q: (values.flip(-1), q.flip(-1)), "ascending"),
        (lambda values, q: (values, q * 1.001), "not orthogonal"),
        (lambda values, q: (values, q.half().float()), "not orthogonal"),
        (lambda values, q: (values, q.mT), "residual"),
        (lambda values, q: (values * 1.001, q), "residual"),
        (lambda values, q: (values * float("nan"), q), "NaN"),
        (lambda values, q: (values, q[:1]), "shape"),
        (lambda values, q: values, "pair"),
    ],
)
def test_eigh_is_judged_by_its_invariants(spectrum, change, complaint):
    problem, model = load("eigh")
    a = problem["get_inputs"](spectrum)[0][:64]
    found = problem["check_output"]((a,), change(*model(a)))
    assert found is None if complaint is None else complaint in found
