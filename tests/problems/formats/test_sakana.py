import shutil

import pytest
from kernelloop.problems.formats.table import format_of
from kernelloop.problems.source.catalog import resolve_problem

from kernelloop.errors import InvalidCandidate, ProblemError


@pytest.mark.parametrize(("problem", "backward"), [("sakana.py", False), ("robust", False), ("robust", True)])
def test_a_bare_cpp_file_is_a_candidate(samples, judge, problem, backward):
    verdict = judge(samples / problem, (samples / "affine.cpp").read_text(), backward=backward)
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.nvcc
def test_a_typo_in_a_bare_cuda_file_is_found_at_its_line(samples, judge):
    source = (samples / "affine.cu").read_text().replace("threadIdx", "threadIndex")
    verdict = judge(samples / "sakana.py", f"My kernel:\n```cuda\n{source}```\n", device="auto")
    assert verdict.status == "compile_error", verdict.feedback
    assert verdict.diagnostics[0].line == 6


@pytest.mark.gpu
@pytest.mark.parametrize("problem", ["sakana.py", "robust"])
def test_a_bare_cuda_file_is_a_candidate(samples, judge, problem):
    verdict = judge(samples / problem, (samples / "affine.cu").read_text(), device="cuda")
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.gpu
@pytest.mark.shared
def test_the_published_mse_kernel_is_correct(shared, judge):
    verdict = judge(shared / "seeds/mse", (shared / "seeds/mse/kernel.cu").read_text(), device="cuda")
    assert verdict.status == "correct", verdict.feedback


def test_every_configuration_is_a_case_once_and_shared_keys_win(samples, load):
    cases = load(samples / "robust").cases
    found = [(case.init["shift"], case.inputs["rows"], case.inputs["width"], case.init["width"]) for case in cases]
    assert found == [(0.5, 4, 8, 8), (0.5, 7, 8, 8), (2.0, 4, 8, 8), (2.0, 4, 33, 33), (2.0, 7, 33, 33)]


def test_a_kernel_that_fits_only_the_default_configuration_fails(samples, judge):
    verdict = judge(samples / "robust", "def forward(x, weight, shift): return x * weight + 0.5")
    assert verdict.status == "incorrect"
    assert "shift=2.0" in verdict.feedback


def test_a_wrong_gradient_is_named(samples, judge):
    source = "def backward(upstream, x, weight): return upstream * weight, (upstream * x).mean(0)"
    verdict = judge(samples / "robust/func_backward.py", source)
    assert verdict.status == "incorrect"
    assert "gradient of weight" in verdict.feedback


def test_a_file_that_binds_only_backward_asks_for_the_backward_part(samples):
    problem, both = resolve_problem(str(samples / "robust")), (samples / "affine.cpp").read_text()
    assert not format_of(problem).implies_backward(problem, both)
    assert format_of(problem).implies_backward(problem, both.replace('m.def("forward", &forward);', ""))


@pytest.mark.parametrize(
    ("source", "message"), [("#include <torch/extension.h>\nint x;", "PYBIND11_MODULE"), ("x = 1", "`forward`")]
)
def test_a_missing_function_is_named(samples, load, tmp_path, source, message):
    with pytest.raises(InvalidCandidate, match=message):
        load(samples / "sakana.py").import_candidate(source, tmp_path)


def test_a_broken_configuration_is_named(samples, load, tmp_path):
    shutil.copytree(samples / "robust", tmp_path / "task")
    (tmp_path / "task/config_forward.json").write_text('{"single_init_configs": [{}]}')
    with pytest.raises(ProblemError, match=r"config_forward\.json: single_input_configs"):
        load(tmp_path / "task")
