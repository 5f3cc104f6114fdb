"""CUTLASS, CuTe DSL and TileLang in the sandbox. Without a GPU, the prompts' own templates are compiled for one."""

import importlib.util

import pytest
from kernelloop.agent.prompts.rendering import PROMPTS
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from service_harness import PROBLEM

RELU = problem_from_source("relu", PROBLEM)
ON_CPU = Options(device="cpu", stop_after="check")
USE = "\n\nclass ModelNew(Model):\n    def forward(self, x):\n        return fused(x).relu() + 1\n"
COMPILE = {
    "cute": "like = cute.runtime.make_fake_compact_tensor(cute.Float32, (64,))\n"
    "cute.compile(launch, like, like, cute.runtime.make_fake_stream(), options='--gpu-arch sm_90')\n",
    "tilelang": "tilelang.compile(program(1024, 'float32'), out_idx=[1], target={'kind': 'cuda', 'arch': 'sm_90'})\n",
}
FAULTS = {"cute": ("= x[at]", "= x[at, 2]"), "tilelang": ("= x[block * BLOCK + i]", "= x[block, i]")}


def needs(package, extra):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs pip install '.[{extra}]'")


LANGUAGES = [
    pytest.param("cute", marks=needs("cutlass", "cute")),
    pytest.param("tilelang", marks=needs("tilelang", "tilelang")),
]


def template(language):
    return "import torch\n" + (PROMPTS / f"languages/{language}.py.j2").read_text()


@pytest.mark.nvcc
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_template_compiles_and_its_error_is_a_compile_error_at_its_line(evaluator, language):
    source = f"{template(language)}{COMPILE[language]}ModelNew = Model\n"
    verdict = evaluator.evaluate(RELU, source, ON_CPU)
    assert verdict.status == "correct", verdict.feedback
    verdict = evaluator.evaluate(RELU, faulty := source.replace(*FAULTS[language]), ON_CPU)
    assert (verdict.status, verdict.code) == ("compile_error", f"{language}_error") and "\x1b" not in verdict.feedback
    assert FAULTS[language][1] in faulty.split("\n")[verdict.diagnostics[0].line - 1]
    assert evaluator.evaluate(RELU, f"{template(language)}1 / 0\n", ON_CPU).status == "runtime_error"


@pytest.mark.nvcc
@needs("cutlass_library", "cutlass")
def test_cutlass_needs_no_include_path_and_its_build_is_fast_and_cached(evaluator, samples):
    verdict = evaluator.evaluate(RELU, (samples / "cutlass_relu.py").read_text(), ON_CPU)
    assert verdict.status == "built", verdict.feedback
    assert verdict.builds[0].path == "split" and verdict.builds[0].key


@pytest.mark.gpu
@pytest.mark.parametrize("language", [*LANGUAGES, pytest.param("cutlass", marks=needs("cutlass_library", "cutlass"))])
def test_each_runs_on_a_gpu(evaluator, samples, language):
    source = (samples / "cutlass_relu.py").read_text() if language == "cutlass" else template(language) + USE
    verdict = evaluator.evaluate(RELU, source, Options(device="cuda", require_custom_kernel=True))
    assert verdict.status == "correct", verdict.feedback
