"""Exported folders, in processes that cannot import kernelloop."""

import json
import subprocess
import sys

import pytest
from kernelloop.optimizer.packaging.kernel_export import ExportOptions, JudgedKernel
from kernelloop.optimizer.packaging.package import kernel_package
from kernelloop.problems.source.catalog import builtin_problem, resolve_problem, starters
from kernelloop.sandbox.options import Options
from kernelloop.service.library.exporting import files_of, find_attempt
from service_doubles import correct

from kernelloop.errors import ProblemError
from kernelloop.folders import write_folder

OWN_TEST = "import runpy; runpy.run_path('fast/test_kernel.py', run_name='__main__')"


@pytest.fixture
def export(gateway, tmp_path):
    def export(problem, source, device="cpu", **options):
        attempt = gateway.judge(problem, source, Options(device=device))
        assert attempt.status == "correct", attempt.verdict.feedback
        write_folder(
            files_of(gateway, find_attempt(gateway, attempt.id), "fast", ExportOptions(**options)), tmp_path / "fast"
        )
        return tmp_path / "fast"

    return export


@pytest.fixture
def without_kernelloop(tmp_path):
    def run(*scripts, passes=True):
        code = "\n".join(["import sys; sys.modules['kernelloop'] = None", *scripts])
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode == 0) == passes, done.stdout + done.stderr
        return done.stderr

    return run


def test_an_export_passes_its_test_and_its_drop_in_is_careful(export, without_kernelloop, wasteful, direct, samples):
    folder = export(wasteful, direct)
    assert (folder / "kernel.py").read_text() == direct
    assert json.loads((folder / "evidence.json").read_text())["verdict"]["status"] == "correct"
    assert "Ran 4 tests" in without_kernelloop((samples / "use_drop_in.py").read_text(), OWN_TEST)

    (folder / "kernel.py").write_text(direct.replace("* self.factor", "* self.factor * 1.01"))
    assert "failures=3" in without_kernelloop(OWN_TEST, passes=False)


def test_a_drop_in_serves_nothing_stale_and_can_be_traced_counted_and_undone(export, without_kernelloop, samples):
    export(resolve_problem(str(samples / "scaled.py")), (samples / "scaled_folding.py").read_text())
    assert "Ran 4 tests" in without_kernelloop((samples / "use_in_production.py").read_text(), OWN_TEST)


def test_a_captured_module_is_swapped_back_into_its_model(export, without_kernelloop, samples, tmp_path):
    project = f"import sys; sys.path.insert(0, {str(samples / 'project')!r})"
    script = (samples / "swap_captured.py").read_text()
    subprocess.run([sys.executable, "-c", f"{project}\n{script}\ncapture()"], cwd=tmp_path, check=True)
    export(resolve_problem(str(tmp_path / "mixer")), (samples / "mixer_candidate.py").read_text())
    assert "OK (skipped=3)" in without_kernelloop(project, script, "swap()", OWN_TEST)
    export(resolve_problem(str(tmp_path / "mixer")), (samples / "mixer_candidate.py").read_text(), test_data=True)
    assert without_kernelloop(OWN_TEST).endswith("OK\n")


@pytest.mark.gpu
def test_an_export_carries_the_header_that_its_kernel_includes(export, without_kernelloop):
    problem = builtin_problem("gibbs")
    folder = export(problem, next(one.source for one in starters(problem) if one.device == "cuda"), "cuda")
    assert (folder / "include/kernelloop/rng.cuh").is_file()
    assert "OK" in without_kernelloop(OWN_TEST)


def test_what_is_not_correct_or_not_there_is_not_exported(gateway, wasteful):
    attempt = gateway.judge(wasteful, "class ModelNew(:", Options(device="cpu"))
    with pytest.raises(ProblemError, match="Only a correct"):
        files_of(gateway, find_attempt(gateway, attempt.id))
    with pytest.raises(ProblemError, match="no attempt, run or problem"):
        find_attempt(gateway, "nothing")


def test_an_export_builds_with_the_cutlass_headers_that_the_judge_had(gateway, samples, write, tmp_path, monkeypatch):
    write("site/cutlass_library/__init__.py", "")
    write("site/cutlass_library/source/include/cute/marker.hpp", "")
    problem = resolve_problem(str(samples / "robust"))
    source = "#include <cute/marker.hpp>\n" + (samples / "affine.cu").read_text()
    verdict = correct().model_copy(update={"options": Options()})
    write_folder(
        kernel_package(JudgedKernel(problem, source, verdict, "a", confirmed=False), "fast"), tmp_path / "fast"
    )
    script = """
import torch.utils.cpp_extension as extension
import os
extension.load = lambda *_, **__: print(*os.environ["CPATH"].split(":"))
import fast
fast.build()"""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    asked = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert str(tmp_path / "site/cutlass_library/source/include") in asked
