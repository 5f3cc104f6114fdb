import re
import textwrap

import pytest
from kernelloop.problems.source.catalog import builtin_problem
from kernelloop.sandbox.options import Options

D = "device=x.device"
LOOP = f"return x + torch.stack([torch.randn(50, {D}) for _ in range(40)])"
TWO = f"a = torch.randn(40, 50, {D})\nb = torch.randn(40, 50, {D})\n"
REORDERED = {
    "merged": (LOOP, f"z = torch.randn(40, 50, {D})\nreturn x + z"),
    "merged and transposed": (LOOP, f"z = torch.randn(50, 40, {D})\nreturn x + z.T"),
    "split": (f"return x + torch.randn(40, 50, {D})", LOOP),
    "split by columns": (
        f"return x + torch.rand(40, 50, {D})",
        f"a = torch.rand(40, 20, {D})\nb = torch.rand(40, 30, {D})\nreturn x + torch.cat([a, b], 1)",
    ),
    "swapped": (TWO + "return x * a + b", TWO + "return x * b + a"),
    "swapped distributions": (
        "a = torch.rand_like(x)\nb = torch.randn_like(x)\nreturn x * a + b",
        "b = torch.randn_like(x)\na = torch.rand_like(x)\nreturn x * a + b",
    ),
    "interleaved": (
        "return torch.stack([row * torch.rand_like(row) + torch.randn_like(row) for row in x])",
        "a = torch.rand_like(x)\nb = torch.randn_like(x)\nreturn x * a + b",
    ),
    "inside distributions": (LOOP, "return torch.distributions.Normal(x, 1.0).sample()"),
    "inside dropout": ("return F.dropout(x, 0.3)", "return F.dropout(x.T.contiguous(), 0.3).T"),
}


@pytest.mark.parametrize("name", REORDERED)
def test_right_arithmetic_in_another_order(judge, device, name):
    reference, candidate = REORDERED[name]
    verdict = judge(reference, candidate, device=device)
    assert verdict.code == "rng_order", verdict.feedback
    if "=" in candidate.splitlines()[0].partition("(")[0]:
        pasted = f"{verdict.draws.suggestion}\n{candidate.splitlines()[-1]}"
        assert judge(reference, pasted, device=device).status == "correct"


def test_a_draw_inside_an_expression_gets_a_name_that_the_candidate_does_not_use(judge):
    candidate = "drawn = x\nnoise = {}.t() * 1.0\nreturn drawn + noise"
    verdict = judge(LOOP, candidate.format("torch.randn(50, 40)"))
    name = re.search(r"use `(\w+)` in place of the random calls at line 7", verdict.feedback)[1]
    pasted = candidate.format(name).replace("\n", f"\n{verdict.draws.suggestion}\n", 1)
    assert judge(LOOP, pasted).status == "correct"


def test_both_patterns_and_their_lines_are_shown(judge):
    feedback = judge(*REORDERED["merged"]).feedback
    assert "reference: 40 x randn(50)" in feedback and "candidate: 1 x randn(40, 50)" in feedback
    assert "They part at draw 1" in feedback and "at line 6" in feedback and "rng.cuh" in feedback


@pytest.mark.parametrize(
    ("candidate", "code", "words"),
    [
        (LOOP.replace("x + ", "x - "), "mismatch", "The randomness is not the cause"),
        ("return x - torch.randn_like(x)", "mismatch", "replay cannot decide"),
        ("return x + 0", "rng_missing", "2,000 fewer normal"),
        ("torch.randn(7)\n" + LOOP, "rng_extra", "7 more normal"),
        (LOOP.replace("return", "y =") + "\ntorch.rand(3)\nreturn y", "rng_extra", "3 more uniform"),
        ("return x + torch.rand_like(x)", "rng_distribution", "uniform where the reference draws normal"),
        ("return x + torch.randn(40, 50, generator=torch.Generator())", "rng_generator", "of its own"),
        ("torch.manual_seed(3)\n" + LOOP, "rng_reseeded", "(to 3)"),
        ("with torch.random.fork_rng([]):\n    " + LOOP, "rng_state", "another state"),
    ],
)
def test_each_fault_of_the_draws_has_its_own_message(judge, candidate, code, words):
    verdict = judge(LOOP, candidate)
    assert (verdict.status, verdict.code) == ("incorrect", code) and words in verdict.feedback, verdict.feedback


@pytest.mark.gpu
def test_a_draw_on_the_other_device(judge):
    assert judge(LOOP, "return x + torch.randn(40, 50).cuda()", device="cuda").code == "rng_device"


def test_draws_made_from_cpp_are_recorded(judge):
    init = """
        from torch.utils.cpp_extension import load_inline
        source = "torch::Tensor add(torch::Tensor x) { return x + torch::randn_like(x); }"
        self.extension = load_inline("noise", source, functions=["add"], extra_cflags=["-O2"])"""
    assert judge(LOOP, "return self.extension.add(x)", own_init=init).code == "rng_order"


def test_draws_that_agree_by_luck_of_size_are_warned_of(judge):
    verdict = judge(LOOP.replace("50", "64"), "return x + torch.randn_like(x)", "torch.randn(40, 64)")
    assert verdict.status == "correct" and "rng_order" in [warning.code for warning in verdict.warnings]


def gibbs_with(noise):
    source = builtin_problem("gibbs").source.replace("class Model", "class ModelNew")
    source = source.replace("torch.randn(x.shape[0], device=x.device)", "noise[i]")
    setup = f"n, size = x.shape[0], (self.dim, x.shape[0])\nwith x.device:\n    noise = {noise}\n"
    return source.replace("        x = x.clone()\n", textwrap.indent(setup + "x = x.clone()\n", " " * 8))


@pytest.mark.parametrize(
    ("noise", "status"),
    [
        ("torch.randn(size)", "correct"),
        ("1.05 * torch.randn(size)", "incorrect"),
        ("(torch.rand(size) - 0.5) * 12**0.5", "incorrect"),
        ("torch.randn(self.dim, 1).expand(size)", "incorrect"),
        ("torch.randn(size, generator=torch.Generator(x.device).manual_seed(0))", "incorrect"),
    ],
)
def test_distribution_contract(evaluator, device, noise, status):
    options = Options(
        device=device, rng="distribution", sizes={"batch_size": 1000, "dim": 8}, stop_after="check", seed=1
    )
    verdict = evaluator.evaluate(builtin_problem("gibbs"), gibbs_with(noise), options)
    assert (verdict.status, verdict.code) == (status, "wrong_distribution" if status == "incorrect" else None)


def test_under_distribution_what_is_not_random_must_still_be_right(judge):
    reference = "return x + torch.randn_like(x), x * 1.1"
    assert judge(reference, reference + " * 1.001", rng="distribution").status == "incorrect"
    assert judge(reference, reference, rng="distribution", stop_after=None, seed=1).status == "correct"


def test_under_distribution_imaginary_parts_are_compared(judge):
    reference = "return torch.complex(x + torch.randn_like(x), torch.randn_like(x) * {})".format
    assert judge(reference(1), reference(1), rng="distribution", seed=1).status == "correct"
    assert judge(reference(1), reference(0), rng="distribution", seed=1).code == "wrong_distribution"


def test_under_distribution_outputs_of_any_kind_pass_against_themselves(judge):
    kinds = "torch.complex(x, x).conj(), x.to(torch.float8_e4m3fn), x > 0, x[:0], x.log(), x.sum()"
    verdict = judge(*[f"return torch.randn(()), {kinds}"] * 2, rng="distribution", seed=1)
    assert verdict.status == "correct", verdict.feedback


NORM = "F.layer_norm(x, (50,))"
IN_BF16 = f"{NORM}.bfloat16() * x[0].bfloat16()"
LOOSE = {"tolerances": {"fp32": {"atol": 0, "rtol": 1e-2}}}


@pytest.mark.parametrize(
    ("reference", "candidate", "options", "status"),
    [
        (IN_BF16, f"({NORM} * x[0]).bfloat16()", {}, "correct"),
        (IN_BF16, f"({NORM} * x[0] * 1.05).bfloat16()", {}, "incorrect"),
        ("(x + 1000) - 1000", "x + 0", {}, "correct"),
        (NORM, f"{NORM} + 1e-4 * torch.randn_like(x)", {}, "incorrect"),
        (NORM, f"{NORM} + (torch.rand_like(x) < 0.01) * 1e-2", {}, "incorrect"),
        (NORM, f"{NORM} * 1.005", LOOSE, "correct"),
    ],
    ids=["rounded once", "scaled", "more accurate", "faint noise", "rare noise", "own tolerance"],
)
def test_under_distribution_a_fixed_output_has_the_usual_bound(judge, reference, candidate, options, status):
    sides = (f"return {fixed}, torch.randn(9)" for fixed in (reference, candidate))
    verdict = judge(*sides, rng="distribution", seed=1, **options)
    assert verdict.status == status, verdict.feedback


def test_under_distribution_a_fixed_outputs_own_rounding_counts_in_a_long_chain(judge):
    chain = "y = x.{}\nfor _ in range(7): y = y * 1.01 + y.flip(0) * 0.02\nreturn y.bfloat16(), torch.randn(9)".format
    verdict = judge(chain("bfloat16()"), chain("float()"), "torch.randn(200, 200)", rng="distribution", seed=1)
    assert verdict.status == "correct", verdict.feedback


TWO_CASES = {
    "arguments": "x, t",
    "extra": "SHAPES = [{'t': 0}, {'t': 1}]\ndef get_inputs(t): return [torch.randn(40, 50), t]",
}


def test_a_later_case_that_draws_selects_the_distribution_contract(judge):
    reference = "return x + torch.randn_like(x) if t else x[0] * 2"
    right = reference.replace("x + ", "x - ")
    assert judge(reference, right, rng="distribution", seed=1, **TWO_CASES).status == "correct"
    assert judge(reference, right + ".001", rng="distribution", seed=1, **TWO_CASES).code == "mismatch"
    assert judge(reference, right.replace("like(x)", "like(x.T.contiguous()).T"), **TWO_CASES).code == "mismatch"


def test_unseeded_noise_in_a_later_case_widens_no_bound(judge):
    noise = "torch.tensor(__import__('numpy').random.default_rng().normal(0, 0.01, 50), dtype=x.dtype)"
    verdict = judge(f"return x + {noise} * t", "return x + 0.01 * t", **TWO_CASES)
    assert verdict.code == "unrepeatable_reference", verdict.feedback


def test_a_later_case_that_keeps_state_makes_the_problem_stateful(judge):
    reference = "self.calls += t\nreturn x + (self.calls > 9)"
    options = TWO_CASES | {"init": "self.calls = 0", "stop_after": None}
    verdict = judge(reference, reference, **options)
    assert verdict.status == "correct" and verdict.verified.stateful, verdict.feedback
    assert judge(reference, "return x + 0", **options).code == "mismatch"


def test_under_distribution_noise_is_compared_though_some_calls_draw_none(judge):
    reference = "return x + torch.randn_like(x) * {} if __import__('random').random() < 0.9 else x + 0".format
    assert judge(reference(1), reference(1), rng="distribution", seed=1).status == "correct"
    assert judge(reference(1), reference(1.15), rng="distribution", seed=1).code == "wrong_distribution"
