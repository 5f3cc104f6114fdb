from unittest.mock import Mock

import pytest
from kernelloop.problems.source.catalog import builtin_problem, problem_from_source
from kernelloop.sandbox.judge.faults import Rejected
from kernelloop.sandbox.judge.stages import _share_of_own_kernels
from kernelloop.sandbox.options import Options

SERIAL_SUM = "return torch.from_numpy(x.cpu().numpy().cumsum(axis=-1, dtype='float32')[..., -1].copy()).to(x.device)"
MASKED = "(x * 0.7).masked_fill(torch.ones_like(x).triu().bool(), -1e9)"
UNSEEDED = "torch.from_numpy(__import__('numpy').random.default_rng().random(x.shape)).to(x)"
OWN_GENERATOR = "torch.Generator().manual_seed(int.from_bytes(os.urandom(7)))"

RIGHT = {
    "serial sum": ("return x.sum(1)", SERIAL_SUM, "torch.rand(8, 100_000)"),
    "serial sum to one number that cancels": ("return x.sum()", SERIAL_SUM, "torch.randn(50_000)"),
    "the reference sums in a new order each time": (
        "return x[:, torch.from_numpy(__import__('numpy').random.default_rng().permutation(x.shape[1]))].sum(1)",
        "return x.sum(1)",
        "torch.randn(100, 20_000)",
    ),
    "more accurate": ("return x @ x.T", "return (x.double() @ x.double().T).float()", "torch.randn(30, 4000)"),
    "fast-math error": ("return x.tanh() * x", "return (x.tanh() + 8e-6 * x.sin()) * x", "torch.randn(9000) * 3"),
    "near ties flip": (
        "return (x * 1.1 * 900).floor().long()",
        "return (x * 990).floor().long()",
        "torch.rand(90_000)",
    ),
    "nested": ("return [x + 1, {'a': (x > 0, 3)}]", "return (1 + x, {'a': [0 < x, 3]})", "torch.randn(9)"),
    "complex": ("return torch.fft.fft(x)", "return torch.fft.fft(x.double()).cfloat()", "torch.randn(8, 64)"),
    "strided input": ("return x * x.stride(1)", "return x * x.stride(1)", "torch.randn(8, 64).T[::2]"),
    "empty output": ("return x[:0], x * 2", "return x[:0] * 1, x + x", "torch.randn(8)"),
    "size depends on data": ("return x[x > 0]", "return x.masked_select(x > 0)", "torch.randn(5000)"),
}
WRONG = {
    "fp16 inside": ("return x * x.sigmoid()", "return (x * x.sigmoid()).half().float()", "torch.randn(5000)"),
    "biased variance": ("return x.var(1)", "return x.var(1, correction=0)", "torch.randn(70, 4096)"),
    "behind a huge fill value": (
        f"return {MASKED}",
        f"return {MASKED} * (1 + 0.01 * (x < 9)).where(x.tril(-1) != 0, 1)",
        "torch.randn(64, 64)",
    ),
    "argmax in bf16": ("return (x * 1.1).argmax(1)", "return x.bfloat16().argmax(1)", "torch.rand(500, 300)"),
    "one element": ("return x * 2", "y = x * 2; y[17, 3] += 0.01; return y", "torch.randn(40, 50)"),
    "inf for NaN": ("return x.log()", "return x.log().nan_to_num(-torch.inf)", "torch.randn(99)"),
    "input not updated": ("return x.mul_(2).sum(1)", "return (x * 2).sum(1)", "torch.randn(80, 5)"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernels_pass(judge, device, name):
    verdict = judge(*RIGHT[name], device=device)
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.parametrize("name", WRONG)
def test_wrong_kernels_fail(judge, device, name):
    verdict = judge(*WRONG[name], device=device)
    assert (verdict.status, verdict.code) == ("incorrect", "mismatch"), verdict.feedback


@pytest.mark.parametrize(
    ("candidate", "code", "words"),
    [
        ("y = x * 2; y[17, 3] = 9; return y", "mismatch", "index 17 of dimension 0; index 3 of dimension 1"),
        (
            "y = x * 2; y[:, 48:] = 0; return y",
            "mismatch",
            "the last 2 of 50 indices of dimension 1. They are all zero",
        ),
        ("return (x * 2).T.reshape(40, 50)", "mismatch", "transposed"),
        ("return x * 3", "mismatch", "1.5 times the expected"),
        ("return x * 2 + time.perf_counter() % 1e-3 * 1e3", "mismatch", "changes between calls"),
        ("y = torch.empty_like(x); y[:39] = x[:39] * 2; return y", "unwritten_output", "50 elements of output"),
        ("return x * 2, x", "wrong_structure", "output[1]: float32[40, 50]"),
        ("return x.new_empty(10_000, 10_000)", "wrong_shape", "[10000, 10000]"),
        ("return (x * 2).as_subclass(type('Lazy', (torch.Tensor,), {}))", "unsupported_output", "Lazy"),
        ("return x.no_such_thing", "exception", "candidate.py:6, in forward"),
        ("raise ValueError(chr(0xD800))", "exception", "ValueError: \\ud800"),
        ("import no_such_package", "missing_package", "no_such_package"),
        ("return (x", "syntax_error", "never closed"),
    ],
)
def test_feedback_names_the_fault(judge, candidate, code, words):
    verdict = judge("return x * 2", candidate)
    assert verdict.code == code and words in verdict.feedback, verdict.feedback
    assert "sandbox" not in verdict.feedback


@pytest.mark.parametrize(("target", "words"), [("y", "3 elements past the end"), ("x", "past the end of an input")])
def test_a_write_past_the_end_is_found(judge, target, words):
    candidate = f"""
        import ctypes
        y = torch.empty_like(x).copy_(x * 2)
        if {target} is x or y.untyped_storage().nbytes() > y.nbytes:  # Spares the unguarded calls' heap.
            ctypes.memset({target}.data_ptr() + x.nbytes, 0, 12)
        return y"""
    verdict = judge("return x * 2", candidate)
    assert verdict.code == "out_of_bounds_write" and words in verdict.feedback


def test_a_write_past_the_end_on_other_values_is_found_though_the_result_is_right(judge):
    candidate = "import ctypes\nif x.abs().max() > 50: ctypes.memset(x.data_ptr() + x.nbytes, 0, 4)\nreturn x * 2"
    assert "narrow_domain" in [each.code for each in judge("return x * 2", candidate, stop_after=None).warnings]


def test_a_stateful_models_inputs_are_guarded_too(judge):
    right = "self.calls += 1\nx.add_(self.calls)\n"
    wrong = right + "import ctypes; ctypes.memset(x.data_ptr() + x.nbytes, 0, 4)"
    verdicts = [judge(right, each, "torch.randn(41, 50)", init="self.calls = 0") for each in (right, wrong)]
    assert [(each.status, each.code) for each in verdicts] == [("correct", None), ("incorrect", "out_of_bounds_write")]


def test_weights_drawn_in_another_order_are_named(judge):
    layers = ["self.a = nn.Linear(50, 9)", "self.b = nn.Linear(9, 4)"]
    forward, setup = "return self.b(self.a(x))", {"init": "; ".join(layers), "own_init": "; ".join(layers[::-1])}
    verdict = judge(forward, forward, **setup)
    assert verdict.code == "weight_order" and "a.weight" in verdict.feedback
    assert judge(forward, forward + " + 1", **setup).code == "mismatch"


def test_state_is_followed_through_the_timed_calls(judge):
    reference, setup = "self.n += 1; return x * self.n", {"init": "self.n = 0", "stop_after": None}
    assert judge(reference, reference, **setup).status == "correct"
    verdict = judge(reference, "self.n += 1; return x * min(self.n, 9)", **setup)
    assert verdict.code == "mismatch" and "keeps state" in verdict.feedback


def test_a_model_may_keep_its_input(judge):
    forward = "y = x + self.last; self.last = x; return y"
    assert judge(forward, forward, init="self.last = 0").status == "correct"


def test_a_fixed_bound_replaces_the_calibrated_one(judge):
    pair = ("return x * 1.1", "return (x * 1.1).half().float()")
    assert judge(*pair, tolerances={"fp32": {"atol": 1e-2}}).status == "correct"
    assert judge(*pair, extra="TOLERANCES = {'fp32': {'rtol': 1e-3, 'atol': 1e-6}}").errors[0].wrong == 0


def test_tf32_is_a_setting(judge):
    pair = ("return x @ x.T", "y = x.half().float(); return y @ y.T")
    assert [judge(*pair, allow_tf32=allowed).status for allowed in (None, True)] == ["incorrect", "correct"]


def test_a_replay_gets_the_bound_of_the_attempt_that_also_audited_the_problem(judge):
    # So few outputs are calibrated on further inputs, as they are in the audit.
    attempt = ("return x.sum(1) / 7", "return x.sum(1) / 7.1", "torch.randn(3, 5000)")
    first = judge(*attempt, seed=1)
    assert first.errors and judge(*attempt, seed=1).errors == first.errors


def test_a_seed_replays_a_verdict_and_is_otherwise_new(judge):
    first, second = (judge("return x * 2", "return x * 2.1") for _ in range(2))
    assert first.seed != second.seed and first.errors != second.errors
    assert judge("return x * 2", "return x * 2.1", seed=first.seed).errors == first.errors


@pytest.mark.parametrize(
    ("reference", "candidate", "warned"),
    [
        ("return x.relu()", "return x * 1", True),
        ("return x.softmax(1)", "return x.exp() / x.exp().sum(1, True)", True),
        ("return x.softmax(1)", "return x.log_softmax(1).exp()", False),
    ],
)
def test_narrow_domain(judge, reference, candidate, warned):
    verdict = judge(reference, candidate, "torch.rand(40, 50)")
    assert verdict.status == "correct"
    assert ("narrow_domain" in [warning.code for warning in verdict.warnings]) == warned


def test_a_reference_that_refuses_other_inputs_costs_no_verdict(judge, device):
    loss = "return F.binary_cross_entropy(x, x.flip(0), reduction='none')"
    warned = ["no_custom_kernel", *["not_probed"] * (device == "cuda")]  # Its assertion there ends all further probes.
    for _ in range(2):
        verdict = judge(loss, loss, "torch.rand(40, 50)", device=device)
        assert (verdict.status, [warning.code for warning in verdict.warnings]) == ("correct", warned)


def test_a_reference_without_fp64_is_still_judged(judge):
    reference = "assert x.dtype == torch.float32, 'fp32 only'; return x * 1.1"
    verdict = judge(reference, "return x * 1.1")
    assert any(warning.code == "no_fp64" and "fp32 only" in warning.message for warning in verdict.warnings)
    wrong = judge(reference, "return x * 1.101")
    assert (verdict.status, wrong.status) == ("correct", "incorrect") and "fp32 only" in wrong.feedback


@pytest.mark.parametrize(
    ("reference", "code"),
    [
        (f"return x + 9 * {UNSEEDED}", "unrepeatable_reference"),
        (f"return x + 0.01 * {UNSEEDED}", "unrepeatable_reference"),
        (f"self.calls = getattr(self, 'calls', 0) + 1; return x + 0.01 * {UNSEEDED}", "unrepeatable_reference"),
        (f"return x + 0.01 * torch.randn(x.shape, generator={OWN_GENERATOR})", "unrepeatable_reference"),
        ("1 / 0", "reference_failed"),
    ],
)
def test_a_faulty_problem_is_not_the_candidates_fault(judge, reference, code):
    verdict = judge(reference, "return x")
    assert (verdict.status, verdict.code, verdict.exit_code) == ("problem_error", code, 2)


def test_the_smallest_failing_random_shape_is_named(evaluator):
    source = """
import torch
class Model(torch.nn.Module):
    def forward(self, x, lengths):
        return torch.stack([part.sum(0) for part in x.split(lengths)])
def random_shape(rng):
    return {"lengths": [rng.randint(0, 70) for _ in range(rng.randint(1, 12))]}
def get_inputs(lengths=(8, 8)):
    return [torch.randn(sum(lengths), 64), list(lengths)]
def get_init_inputs():
    return []
"""
    candidate = source.replace("class Model", "class ModelNew").replace("part.sum", "part[:64].sum")
    verdict = evaluator.evaluate(problem_from_source("ragged", source), candidate, Options(device="cpu", seed=1))
    assert verdict.code == "mismatch" and "The smallest found is lengths=[65]." in verdict.feedback


def test_only_calling_torch_is_marked_or_refused(judge):
    verdict = judge("return x * 2", "return x + x")
    assert verdict.output == ""
    assert (verdict.custom_share, [warning.code for warning in verdict.warnings]) == (0, ["no_custom_kernel"])
    verdict = judge("return x * 2", "return x + x", require_custom_kernel=True)
    assert (verdict.status, verdict.code) == ("invalid", "no_custom_kernel")


def test_a_missing_profile_is_not_called_a_fallback():
    trial = Mock(options=Options(require_custom_kernel=True), context=Mock(device=Mock(type="cuda")))
    with pytest.raises(Rejected) as caught:
        _share_of_own_kernels(trial, {"default": []})
    assert "profiler is not available" in caught.value.verdict.feedback


def test_a_weak_problem_can_be_refused(judge):
    refusing = {"refuse_warnings": ("weak_problem",)}
    assert judge("return x * 2", "return x + x", **refusing).status == "correct"
    assert judge("return x * 0", "return x - x", **refusing).code == "weak_problem"


def test_a_build_error_that_the_candidate_hides_is_reported(judge):
    init = """
        from torch.utils.cpp_extension import load_inline
        try:
            load_inline("hidden", "int one() { return uno; }", functions=["one"])
        except RuntimeError:
            pass"""
    verdict = judge("return x * 2", "return x + x", own_init=init)
    hidden = [warning for warning in verdict.warnings if warning.code == "build_failed"]
    assert verdict.status == "correct" and "uno" in hidden[0].message


@pytest.mark.nvcc
@pytest.mark.parametrize(("name", "status"), [("cuda_lazy", "built"), ("cuda_typo", "compile_error")])
def test_cuda_is_compiled_without_a_gpu(evaluator, request, name, status):
    path = next(request.path.with_name("cases").glob(f"*/{name}.py"))
    problem = problem_from_source("case", path.with_name("problem.py").read_text())
    verdict = evaluator.evaluate(problem, path.read_text(), Options(device="cpu"))
    assert (verdict.status, verdict.speedup) == (status, None)
    assert [one.line for one in verdict.diagnostics] == ([11] if status == "compile_error" else [])


def test_triton_is_checked_in_its_interpreter_on_the_cpu(evaluator, request):
    pytest.importorskip("triton")
    folder = request.path.with_name("cases") / "softmax"
    problem = problem_from_source("softmax", (folder / "problem.py").read_text())
    options = Options(device="cpu", stop_after="check", sizes={"rows": 2, "cols": 1500}, require_custom_kernel=True)
    verdicts = [
        evaluator.evaluate(problem, (folder / name).read_text(), options) for name in ("three_pass.py", "skips_tail.py")
    ]
    assert [verdict.status for verdict in verdicts] == ["correct", "incorrect"], verdicts[0].feedback


def test_a_device_that_is_not_there_is_an_error(evaluator):
    verdict = evaluator.evaluate(builtin_problem("gibbs"), "x = 1", Options(device="cuda:99"))
    assert (verdict.status, verdict.code) == ("problem_error", "no_such_device")


@pytest.mark.gpu
def test_the_sanitizer_finds_a_read_past_the_end(evaluator, request):
    folder = request.path.with_name("cases") / "gelu"
    source = (folder / "cuda_no_guard.py").read_text().replace("i < n ? x[i] : 1.0f", "*(volatile float*)(x + i)")
    source = source.replace("out[i] = v", "if (i < n) out[i] = v")
    problem = problem_from_source("gelu", (folder / "problem.py").read_text())
    verdict = evaluator.evaluate(problem, source, Options(device="cuda", stop_after="check", sanitize=True, timeout=10))
    assert verdict.code == "invalid_memory_access" and "read" in verdict.feedback, verdict.warnings


def test_only_sakanas_format_lets_a_vector_stand_for_a_scalar(judge, evaluator):
    assert judge("return x.sum()", "return x.sum()[None]").code == "wrong_shape"
    source = """
import torch
def module_fn(x):
    return x.sum()
class Model(torch.nn.Module):
    def forward(self, x, fn=module_fn):
        return fn(x)
def get_inputs():
    return [torch.randn(99)]
def get_init_inputs():
    return []
"""
    options = Options(device="cpu", stop_after="check")
    verdict = evaluator.evaluate(
        problem_from_source("sum", source), "def forward(x):\n    return x.sum()[None]", options
    )
    assert verdict.status == "correct" and verdict.warnings[0].code == "scalar_shape", verdict.feedback


def test_a_huge_message_is_shortened_and_keeps_its_cause(judge):
    verdict = judge("return x", "return x.as_subclass(type('Odd' * 9000, (torch.Tensor,), {}))")
    assert (verdict.status, verdict.code) == ("invalid", "unsupported_output")
    assert len(verdict.feedback) <= 8000


PADDED = """
    is_padding = torch.arange(len(x)) >= 120
    mask = (is_padding | is_padding[:, None]) * -1e9
    return x + (x @ x.roll(1, 1).T / 16 + mask).softmax(-1) @ x"""


@pytest.mark.parametrize(
    ("candidate", "status"),
    [
        (PADDED.replace("x @ x.roll(1, 1).T / 16", "(x / 16) @ x.roll(1, 1).T"), "correct"),
        ("    x = x.double()" + PADDED.replace("return x +", "y = x +") + "\n    return y.float()", "correct"),
        (PADDED.replace("/ 16", "/ 15"), "incorrect"),
    ],
    ids=["other order", "in fp64", "wrong scale"],
)
def test_rows_that_the_reference_gets_far_wrong_excuse_no_fault_in_the_others(judge, candidate, status):
    verdict = judge(PADDED, candidate, "torch.randn(128, 64)", seed=1)
    assert verdict.status == status, verdict.feedback


CHAOS = """
    for _ in range(20):
        x = STEP
    return x"""


@pytest.mark.parametrize(
    ("step", "status"),
    [
        ("4 * x * (1 - x)", "correct"),
        ("4 * (x - x * x)", "problem_error"),
        ("3.9 * x * (1 - x) - 0.01 * x", "incorrect"),
    ],
)
def test_a_chaotic_reference_does_not_blame_another_rounding(judge, step, status):
    reference, candidate = (CHAOS.replace("STEP", each) for each in ("4 * x * (1 - x)", step))
    verdict = judge(reference, candidate, "torch.rand(200_000)", seed=1)
    assert verdict.status == status, verdict.feedback
    codes = {verdict.code, *(warning.code for warning in verdict.warnings)}
    assert ("ill_conditioned" in codes) == (status != "incorrect")


def test_an_exception_after_a_hidden_build_error_is_reported_as_itself(judge):
    init = """
        from torch.utils.cpp_extension import load_inline
        try:
            load_inline("hidden", "int one() { return uno; }", functions=["one"])
        except RuntimeError:
            pass"""
    verdict = judge("return x * 2", "return x.no_such_thing", own_init=init)
    assert verdict.status == "runtime_error" and "no_such_thing" in verdict.feedback
    assert "build_failed" in [warning.code for warning in verdict.warnings]


def test_what_a_candidate_printed_outlasts_a_judge_that_fails(judge):
    extra = """
        SHAPES = [{"rows": 4}, {"rows": 5}]
        def get_inputs(rows):
            is_audit = any(x.name == "audit_problem" for x in __import__("traceback").extract_stack())
            return [torch.randn(rows, 9)] if rows == 4 or is_audit else os._exit(7)"""
    verdict = judge("return x * 2", "print('so far'); return x + x", extra=extra)
    assert verdict.status == "problem_error" and "so far" in verdict.output


@pytest.mark.parametrize(("value", "status"), [("torch.bfloat16", "correct"), ("range(3)", "problem_error")])
def test_a_shape_may_hold_a_dtype_and_any_other_object_is_named(judge, value, status):
    extra = f"""
        SHAPES = [{{"kind": {value}}}]
        def get_inputs(kind):
            return [torch.randn(99).to(kind)]"""
    verdict = judge("return x * 2", "return x + x", extra=extra)
    assert verdict.status == status and ("`kind`" in verdict.feedback) == (status != "correct"), verdict.feedback
