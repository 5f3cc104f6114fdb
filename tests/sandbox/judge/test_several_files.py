"""Candidates that are folders, problems that are functions, and weights that come by name."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.optimizer.packaging.kernel_export import JudgedKernel
from kernelloop.optimizer.packaging.package import kernel_package
from kernelloop.problems.bundles import bundle, files_in, place_of
from kernelloop.problems.source.catalog import problem_from_source, read_candidate
from kernelloop.problems.text import clean_candidate
from kernelloop.sandbox.options import Options
from kernelloop.service.library.exporting import files_of

from kernelloop.errors import InvalidCandidate
from kernelloop.folders import write_folder

FUNCTION = problem_from_source(
    "twice", "import torch\n\ndef twice(x):\n    return x * 2\n\ndef get_inputs():\n    return [torch.randn(64)]\n"
)
CHECK = Options(device="cpu", stop_after="check")
FILES = {
    "candidate.py": "from lib.build import extension\n\ndef twice(x):\n    return extension.twice(x)\n",
    "lib/build.py": "from pathlib import Path\nfrom torch.utils.cpp_extension import load\n\nextension = load('twice', [str(Path(__file__).with_name('twice.cpp'))])\n",
    "lib/twice.cpp": '#include <torch/extension.h>\n#include "sum.h"\n\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }\n',
    "lib/sum.h": "#pragma once\n\ninline torch::Tensor twice(torch::Tensor x) {\n  return x + x;\n}\n",
}


@pytest.fixture
def folder(write, tmp_path):
    def folder(name="", old="", new=""):
        for path, text in FILES.items():
            write(f"mine/{path}", text.replace(old, new) if path == name else text)
        write("mine/build/stale.py", "class ModelNew: ...")
        return read_candidate(tmp_path / "mine")

    return folder


def passes_its_own_test(problem, source, verdict, folder):
    write_folder(kernel_package(JudgedKernel(problem, source, verdict, "a", confirmed=False), "fast"), folder)
    done = subprocess.run([sys.executable, folder / "test_kernel.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_folder_takes_the_fast_build(evaluator, folder):
    verdict = evaluator.evaluate(FUNCTION, folder(), CHECK)
    assert verdict.status == "correct" and verdict.builds[0].path != "stock", verdict.feedback


@pytest.mark.nvcc
def test_a_folder_with_cuda_is_built_and_on_a_gpu_is_right(evaluator, samples, device):
    verdict = evaluator.evaluate(FUNCTION, read_candidate(samples / "twice_cuda"), Options(device=device))
    assert verdict.status == {"cpu": "built", "cuda": "correct"}[device], verdict.feedback
    assert verdict.builds[0].path == "split" and (device == "cpu" or verdict.custom_share == 1)


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "status"),
    [
        ("lib/sum.h", "x + x", "x + y", 4, "compile_error"),
        ("lib/build.py", "= load(", "= (load(", 4, "compile_error"),
        ("lib/build.py", "import load", "import lode", 2, "runtime_error"),
        ("candidate.py", "extension.twice", "extension.thrice", 4, "runtime_error"),
    ],
)
def test_an_error_is_at_its_own_file_and_line(evaluator, folder, name, old, new, line, status):
    verdict = evaluator.evaluate(FUNCTION, folder(name, old, new), CHECK)
    assert (verdict.status, verdict.diagnostics[0].file, verdict.diagnostics[0].line) == (status, name, line), (
        verdict.feedback
    )
    assert name in verdict.feedback


def test_a_folder_for_a_function_is_exported(evaluator, tmp_path):
    source = bundle({"main.py": "from helper import kernel\n", "helper.py": "def kernel(x):\n    return x + x\n"})
    passes_its_own_test(FUNCTION, source, evaluator.evaluate(FUNCTION, source, Options(device="cpu")), tmp_path / "out")


def test_a_candidate_without_a_function_does_not_pass_as_the_reference(evaluator):
    assert evaluator.evaluate(FUNCTION, "import torch\n", CHECK).code == "missing_class"


names = st.from_regex(r"([a-c]{1,2}/)?[a-c]{1,2}\.py", fullmatch=True)


@given(
    st.dictionaries(names, st.lists(st.text("ab #:`\t", max_size=9), min_size=1, max_size=4), min_size=1, max_size=4)
)
def test_each_line_of_a_bundle_is_found_in_its_file(lines):
    files = {name: "".join(f"{line}\n" for line in text) for name, text in lines.items()}
    source = clean_candidate(bundle(files))
    assert files_in(source) == files
    for number, text in enumerate(source.split("\n")[:-1], 1):
        name, line = place_of(source, number)
        assert text == (lines[name][line - 1] if line else f"#: file {name}")


@pytest.mark.parametrize("name", ["../a.py", "/a.py", "a/../../b.py", "main.py", "main.py/b.py", ".hidden", ""])
def test_a_bundle_stays_in_its_folder(name):
    with pytest.raises(InvalidCandidate, match="plain relative path"):
        clean_candidate(f"#: file main.py\npass\n#: file {name}\npass\n")


def test_weights_that_come_by_name_are_suggested_judged_and_exported(evaluator, wasteful, tmp_path):
    source = wasteful.source.replace("class Model", "class ModelNew").replace(
        "super().__init__()", "super().__init__(); torch.randn(9)"
    )
    assert "--weights copy" in evaluator.evaluate(wasteful, source, CHECK).feedback
    verdict = evaluator.evaluate(wasteful, source, Options(device="cpu", weights="copy"))
    assert verdict.status == "correct", verdict.feedback
    passes_its_own_test(wasteful, source, verdict, tmp_path / "out")
    renamed = evaluator.evaluate(
        wasteful, source.replace("self.linear", "self.other"), CHECK.model_copy(update={"weights": "copy"})
    )
    assert renamed.code == "weight_names" and "linear.weight" in renamed.feedback


def test_an_export_carries_what_it_includes_of_the_owners_headers(evaluator, write, monkeypatch, tmp_path):
    source = "# #include <kit/all.h>\ndef kernel(x):\n    return x + x\n"
    verdict = evaluator.evaluate(FUNCTION, source, Options(device="cpu"))
    for name, text in {"all.h": '#include "part.h"\n#include "../../secret.h"', "part.h": "", "unused.h": ""}.items():
        write(f"headers/kit/{name}", text)
    write("secret.h", "")
    monkeypatch.setenv("KERNELLOOP_INCLUDE_PATH", str(tmp_path / "headers"))
    files = kernel_package(JudgedKernel(FUNCTION, source, verdict, "a", confirmed=False), "fast")
    assert [name for name in files if name.startswith("include/")] == ["include/kit/all.h", "include/kit/part.h"]


def test_a_warning_can_be_refused_and_an_export_serves_each_verified_precision(gateway, samples):
    problem, folding = (
        problem_from_source("scaled", (samples / "scaled.py").read_text()),
        (samples / "scaled_folding.py").read_text(),
    )
    refused = gateway.judge(problem, folding, CHECK.model_copy(update={"refuse_warnings": ("folds_weights",)}))
    assert (refused.status, refused.code) == ("incorrect", "folds_weights")
    source = "def kernel(x):\n    return x + x\n"
    gateway.judge(FUNCTION, source, CHECK.model_copy(update={"precision": "bf16"}))
    files = files_of(gateway, gateway.get(gateway.judge(FUNCTION, source, Options(device="cpu")).id, source=True))
    assert all(f"{name}[64]" in files["README.md"].decode() for name in (": float32", ": bfloat16"))
