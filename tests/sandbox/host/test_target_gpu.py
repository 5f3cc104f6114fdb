"""Writing for a GPU that is not here: what is said to compile has been compiled, for that GPU."""

import pytest
import torch
from kernelloop.problems.source.catalog import problem_from_source, resolve_problem
from kernelloop.sandbox.compile.triton_record import TritonRecord
from kernelloop.sandbox.devices.inventory import Device
from kernelloop.sandbox.devices.targets import TARGET_GPUS, find_target
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.host.build_only import BuildTarget
from kernelloop.sandbox.host.first_pass import with_compilers_errors
from kernelloop.sandbox.ipc.messages import Failure
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import BuildReport

import kernelloop

PROBLEM = problem_from_source(
    "square",
    """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x @ x
def get_inputs(): return [torch.randn(64, 64, dtype=torch.float16)]
def get_init_inputs(): return []
""",
)
CANDIDATE = """import torch
import triton
import triton.language as tl

@triton.jit
def square(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + at) + tl.zeros((N, N), tl.float16)
    tl.store(out + at, tl.dot(tile, tile))

class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel = square[(1,)](x, out, N=64)
        return out
"""
CUDA = """from torch.utils.cpp_extension import load_inline
SOURCE = '''
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800
#error Another GPU
#endif
__global__ void idle() {}
void run() { idle<<<1, 1>>>(); }
'''
load_inline("only_ampere", "void run();", SOURCE, functions=["run"])
class ModelNew(Model): ...
"""
SWALLOWS = """try:
            square[(1,)](x, out, N=63)
        except Exception:
            pass"""


@pytest.fixture
def judge(evaluator):
    return lambda source, **options: evaluator.evaluate(PROBLEM, source, Options(device="cpu", **options))


@pytest.mark.nvcc
def test_triton_is_compiled_for_the_target_which_answers_for_the_gpu(judge):
    asks = """assert torch.cuda.get_device_properties(x.device).multi_processor_count == 108
        assert ".target sm_80" in kernel.asm["ptx"]
        return out"""
    verdict = judge(CANDIDATE.replace("return out", asks), target_gpu="a100")
    assert (verdict.status, verdict.code) == ("built", None) and "compiles for sm_80 (A100)" in verdict.feedback
    [kernel] = verdict.builds[0].kernels
    assert (kernel.name, kernel.spill_bytes) == ("square(N=64)", 0) and kernel.registers > 16 < kernel.shared_bytes


@pytest.mark.nvcc
def test_a_warm_evaluator_which_has_imported_triton_compiles_it_too():
    source = CANDIDATE.replace("import triton\n", "import triton\nimport triton._C.libtriton.ir as ir\n")
    with Evaluator(warm=True) as warm:
        verdict = warm.evaluate(PROBLEM, source, Options(device="cpu", target_gpu="H100"))
    assert (verdict.status, verdict.code) == ("built", None), verdict.feedback


def test_a_candidate_of_torch_alone_is_not_run_at_a_gpus_sizes(judge):
    source = "class ModelNew(Model): ..."
    assert judge(source, target_gpu="H100").status == "built"
    assert judge(source, target_gpu="H100", stop_after="check").status == "correct"


def test_the_line_that_a_pass_of_triton_printed_reaches_the_feedback():
    failure = Failure(status="compile_error", code="triton_error", message="PassManager::run failed")
    printed = "module {\n/scratch/candidate.py:41:8: error: operand #0 does not dominate this use\n}"
    assert with_compilers_errors(failure, printed).message.endswith(
        "\ncandidate.py:41:8: error: operand #0 does not dominate this use"
    )


@pytest.mark.nvcc
def test_a_check_compiles_and_then_interprets_and_spills_are_reported(judge):
    verdict = judge(CANDIDATE.replace("N=64", "N=64, num_warps=1, maxnreg=32"), target_gpu="A100", stop_after="check")
    assert verdict.status == "correct" and verdict.builds[0].kernels[0].spill_bytes > 0, verdict.feedback


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("old", "new", "target", "cause"),
    [
        ("tl.load(x", "tl.load(y", None, "y is not defined"),
        ("N=64", "N=1000", None, "power of 2"),
        ("N=64", "N=256, num_warps=16", "RTX 4090", "shared memory"),
    ],
)
def test_what_the_gpu_would_refuse_is_a_compile_error(judge, old, new, target, cause):
    verdict = judge(CANDIDATE.replace(old, new), stop_after="build", target_gpu=target)
    assert (verdict.status, verdict.code) == ("compile_error", "triton_error") and cause in verdict.feedback


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("source", "code", "cause"),
    [
        ("class ModelNew(Model): ...", None, "Nothing was compiled"),
        (CANDIDATE.replace("kernel = square", "kernel = misspelt"), "not_compiled", "misspelt"),
        (CANDIDATE.replace("kernel = square[(1,)](x, out, N=64)", SWALLOWS), "not_compiled", "square failed"),
        (CANDIDATE.replace("return out", "return out * out.sum().item()"), "partly_compiled", "item()"),
    ],
    ids=["no kernel", "never launched", "error caught", "needs data"],
)
def test_what_was_not_compiled_is_not_said_to_compile(judge, source, code, cause):
    verdict = judge(source, stop_after="build")
    assert (verdict.status, verdict.code) == ("built", code) and cause in verdict.feedback
    assert "It compiles" not in verdict.feedback


@pytest.mark.nvcc
def test_cuda_is_compiled_for_the_target(judge):
    assert "compiles for sm_80" in judge(CUDA, target_gpu="sm_80").feedback


@pytest.mark.parametrize("other", ["import tilelang", "import cutlass.cute", "from triton import jit"])
def test_an_extension_does_not_vouch_for_kernels_in_another_language(other):
    extension = BuildReport(name="fused", ok=True, cuda=True, path="split", seconds=1)
    assert BuildTarget(Device("cpu", "cpu", "A CPU"), Options()).verdict(other, [extension]).code == "partly_compiled"


def test_a_gpu_that_is_here_comes_before_the_target():
    target = BuildTarget(Device("cuda:0", "cuda", "NVIDIA A100", "8.0"), Options(target_gpu="H100"))
    assert (target.arch, target.ends_with_build(CANDIDATE), target.warnings[0].code) == ("8.0", False, "other_gpu")


def test_a_target_goes_by_its_name_or_its_architecture():
    names = ["h100", "NVIDIA H100 80GB HBM3", "sm_90a", "9.0", "GeForce RTX 4090", "NVIDIA A100-SXM4-80GB", "sm_100"]
    assert [Options(target_gpu=x).target_gpu for x in names] == [*["H100"] * 4, "RTX4090", "A100", "B200"]
    assert all(find_target(gpu.name) == gpu and gpu.shared_bytes for gpu in TARGET_GPUS)
    for name in ("", "H1000", "sm_35", "RTX A1000"):
        with pytest.raises(ValueError, match="name one of"):
            Options(target_gpu=name)


def test_a_record_is_not_read_through_a_link(tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    TritonRecord(is_whole=True).write(hidden)
    [file] = hidden.iterdir()
    (tmp_path / file.name).symlink_to(file)
    assert TritonRecord.read(hidden).is_whole and not TritonRecord.read(tmp_path).is_whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("result", "status"), [("tl.dot(tile, tile)", "correct"), ("tl.dot(tile, tl.trans(tile))", "incorrect")]
)
def test_the_interpreter_computes_in_bf16_as_a_gpu_does(judge, result, status):
    source = CANDIDATE.replace("tl.float16", "tl.bfloat16").replace("tl.dot(tile, tile)", result)
    verdict = judge(source, precision="bf16", stop_after="check")
    assert verdict.status == status, verdict.feedback
    assert status == "correct" or "triton_interpreted" in [each.code for each in verdict.warnings]


@pytest.mark.nvcc
def test_a_kernel_for_a_captured_module_is_compiled(evaluator, tmp_path):
    kernelloop.capture(torch.nn.Tanh(), [(torch.randn(64, 64).half(),)], tmp_path / "tanh")
    options = Options(device="cpu", target_gpu="H100")
    verdict = evaluator.evaluate(resolve_problem(str(tmp_path / "tanh")), CANDIDATE, options)
    assert verdict.feedback.startswith("It compiles for sm_90"), verdict.feedback
