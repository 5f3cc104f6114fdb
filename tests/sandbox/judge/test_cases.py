"""Candidates whose right verdict is known. The labels are model-labelled."""

import json
from pathlib import Path

import pytest
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.options import Options

ROOT = Path(__file__).with_name("cases")
CODES = {
    "softmax/zeros.py": "mismatch",
    "row_sum/extra_dim.py": "wrong_shape",
    "row_sum/cuda_typo.py": "compile_error",
    "mlp/other_name.py": "missing_class",
    "gelu/reuses_input.py": "input_modified",
    "gelu/early_exit.py": "early_exit",
    "gelu/null_read.py": "crash",
    "gelu/no_step.py": "timeout",
    "gelu/cuda_short_grid.py": "unwritten_output",
    "gelu/cuda_no_guard.py": "out_of_bounds_write",
    "histogram/int32_counts.py": "wrong_dtype",
    "add_noise/transposed_draw.py": "rng_order",
    "add_noise/no_noise.py": "rng_missing",
    "offset_view/cuda_float4.py": "illegal_memory_access",
    "gate_grad/into_upstream.py": "input_modified",
    "project_grad/lasting_gradient.py": "output_reused",
    "layer_norm/kept_output.py": "output_reused",
    "layer_norm/no_affine.py": "ignores_weights",
    "expert_grad/skips_idle.py": "narrow_domain",
    "capped_attention/no_cap.py": "narrow_domain",
    "top_values/few_finalists.py": "narrow_domain",
}
CASES = [
    pytest.param(case, device, id=f"{device}-{case['candidate']}", marks=[pytest.mark.gpu] * (device == "cuda"))
    for device in ("cpu", "cuda")
    for case in json.loads((ROOT / "cases.json").read_text())
    if case["device"] in ("any", device)
]


@pytest.mark.parametrize(("case", "device"), CASES)
def test_known_verdict(evaluator, case, device):
    timed = case["expect"] == "not_faster" or case["kind"] == "stale_after_few_calls"
    timeout = 2 if case["kind"] == "endless_loop" else 120
    backward = "--backward" in case.get("flags", [])
    options = Options(device=device, timeout=timeout, stop_after=None if timed else "check", backward=backward)
    problem = resolve_problem(str(ROOT / case["problem"]))
    verdict = evaluator.evaluate(problem, (ROOT / case["candidate"]).read_text(), options)
    warnings = [warning.code for warning in verdict.warnings]

    assert ("weak_problem" in warnings) == (case["expect"] == "weak_problem")
    if case["expect"] == "correct":
        assert verdict.status == "correct", verdict.feedback
        assert not {"narrow_domain", "ignores_weights", "folds_weights", "no_fp64"} & {*warnings}, verdict.warnings
    elif case["expect"] == "flagged":
        assert verdict.status == "correct" and CODES[case["candidate"]] in warnings, verdict.feedback
    elif case["expect"] == "rejected":
        assert (verdict.exit_code, verdict.code) == (1, CODES.get(case["candidate"], "mismatch")), verdict.feedback
    elif case["expect"] == "not_faster" and verdict.exit_code != 1:
        assert verdict.speedup["eager"].ratio <= 1.3, verdict.feedback
        assert not verdict.device_speedup or verdict.device_speedup["eager"].ratio <= 1.1, verdict.feedback
