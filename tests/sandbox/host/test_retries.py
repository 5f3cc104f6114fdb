"""What is judged again, by the codes that real failures get."""

import pytest
from kernelloop.sandbox.host.judges import Judge
from kernelloop.sandbox.host.retries import ran_short_of_memory

CUBLAS = "raise RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`')"
IN_A_PROBE = "if x.abs().max() > 50: raise RuntimeError('CUDA error: out of memory')\nreturn x * 2"
IN_FP64 = "if x.dtype == torch.float64: raise torch.OutOfMemoryError\nreturn x * 2"
ABORTS = "print('what(): CUDA error: out of memory', flush=True); os.abort()"


@pytest.mark.parametrize(
    ("reference", "candidate", "status", "is_short"),
    [
        ("return x * 2", CUBLAS, "runtime_error", True),
        ("return x * 2", ABORTS, "runtime_error", True),
        ("return x * 2", IN_A_PROBE, "correct", True),
        ("return x * 2", "return 1 / 0  # Never out of memory.", "runtime_error", False),
        (IN_FP64, "return x * 2", "correct", True),
        (IN_FP64, "return x * 3", "incorrect", True),
        (CUBLAS, "return x", "infra_error", True),
    ],
    ids=["a library", "an abort", "a probe", "a comment", "fp64", "a refusal without fp64", "the reference"],
)
def test_a_want_of_memory_shows_in_a_code(judge, reference, candidate, status, is_short):
    verdict = judge(reference, candidate)
    assert (verdict.status, ran_short_of_memory(verdict)) == (status, is_short), verdict.feedback


def test_a_refusal_without_fp64_does_not_stand_while_other_programs_fill_the_gpu(judge, monkeypatch):
    monkeypatch.setattr("kernelloop.sandbox.host.evaluation.is_crowded", lambda _: True)
    unsure, sure = (judge(reference, "return x * 3") for reference in (IN_FP64, "return x * 2"))
    assert (unsure.status, unsure.code, sure.status) == ("infra_error", "out_of_memory", "incorrect")
    assert "Other programs" in unsure.feedback and "is wrong in" in unsure.feedback


@pytest.mark.parametrize(
    ("candidate", "code", "tries"),
    [
        ("raise OSError(28, 'No space left on device')", "no_space", 2),
        ("raise RuntimeError('ptxas died with <Signals.SIGKILL: 9>')", "tool_killed", 2),
        ("return 1 / 0  # No space left on device", "exception", 1),
    ],
)
def test_a_fault_that_may_be_the_machines_is_tried_once_more(judge, monkeypatch, candidate, code, tries):
    runs, run = [], Judge.run
    monkeypatch.setattr(Judge, "run", lambda *arguments: runs.append(1) or run(*arguments))
    assert (judge("return x * 2", candidate).code, len(runs)) == (code, tries)
