"""CUDA builds. Compiling needs only nvcc; running what was built needs a GPU."""

import re
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from kernelloop.sandbox.compile.diagnostics import explain
from kernelloop.sandbox.compile.toolchain import job

pytestmark = pytest.mark.nvcc

KERNEL = "__global__ void k(float* x) { x[threadIdx.x] = 1; }\n"
RUN = "void run(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<float>()); }\n"
# g++ alone, or nvcc without torch's headers, would accept each of these.
STOCK_REFUSES = {
    "a kernel called as a function": KERNEL + "void run(torch::Tensor x) { k(x.data_ptr<float>()); }",
    "a device member called by the host": "struct S { __device__ int f() { return 1; } };\n"
    "void run(torch::Tensor x) { x.fill_(S().f()); }",
    "a host overload chosen in a kernel": "float f(float a) { return a; }\n"
    "__device__ double f(double a) { return a; }\n__global__ void k(float* x) { *x = f(*x); }\n" + RUN,
    "a bad instance in dead code": "template <int N> __global__ void k(float* x) { static_assert(N < 2); }\n"
    "void run(torch::Tensor x) { if (false) k<2><<<1, 1>>>(nullptr); }",
    "a launch's comma in a macro's argument": "#define ONCE(s) s\n" + KERNEL
    + "void run(torch::Tensor x) { ONCE(k<<<1, 1>>>(nullptr)); }",
    "half operators turned on too late": "#undef __CUDA_NO_HALF_OPERATORS__\n#include <cuda_fp16.h>\n"
    "__global__ void k(__half* x) { x[0] += x[1]; }\nvoid run(torch::Tensor x) {}",
}  # fmt: skip


@pytest.fixture(scope="module")
def arch():
    return ".".join(map(str, torch.cuda.get_device_capability())) if torch.cuda.is_available() else "9.0"


@pytest.fixture(scope="module")
def features_request(source_request):
    return source_request("features.cu", cuda_cflags=["-O3", "--use_fast_math"], ldflags=["-lcublas"])


@pytest.fixture(scope="module")
def features(build, features_request, arch):
    outcome = build(features_request, arch=arch)
    assert (outcome.report.ok, outcome.report.path) == (True, "split"), (outcome.report.reason, outcome.log)
    return outcome


@pytest.fixture
def scripts(monkeypatch):
    """Every command that builds run during the test."""
    scripts, run = [], job.BuildJob.run
    monkeypatch.setattr(
        job.BuildJob, "run", lambda self, script, *rest: scripts.append(script) or run(self, script, *rest)
    )
    return scripts


def machine_code(outcome):
    tools = Path(find_spec("triton").origin).with_name("backends") / "nvidia/bin"
    argv = [shutil.which("cuobjdump") or tools / "cuobjdump", "--dump-sass", f"{outcome.reply.folder}/features.so"]
    listing = subprocess.run(argv, capture_output=True, text=True, check=True, env={"PATH": str(tools)}).stdout
    return sorted(re.findall(r"/\* 0x[0-9a-f]{16} \*/", function) for function in listing.split("Function : ")[1:])


def test_the_device_code_is_stocks(features, features_request, build, arch):
    stock = build(features_request, arch=arch, mode="stock")
    assert stock.report.ok and len(stock.report.kernels) == len(features.report.kernels) == 10
    assert len(machine_code(stock)) == 10 and machine_code(features) == machine_code(stock)


def test_a_split_library_imports(features, import_built):
    assert "scale * x + shift" in import_built(features).affine.__doc__


@pytest.mark.gpu
def test_a_split_library_computes(features, import_built):
    module, x = import_built(features), torch.randn(1000, device="cuda")
    torch.testing.assert_close(module.affine(x, scale=2), 2 * x + 1)
    for y in (x, x.double(), x.half()):
        torch.testing.assert_close(module.combine(y, True), y + 3)
        torch.testing.assert_close(module.combine(y, False), y * 5, rtol=1e-3, atol=1e-5)
    for launches in (1, 2):
        out, count = module.filter(x, [1, 2, 3, launches])
        torch.testing.assert_close(out, x * (6 + launches))
        assert count == launches
    torch.testing.assert_close(module.rounded(x), [x.half(), x.bfloat16()])
    assert module.sevens(x).eq(7).all() and module.doubled(x).equal(2 * x)


def test_resources_are_reported(build, cuda_request):
    source = "__global__ void k(float* x) { __shared__ float s[64]; s[threadIdx.x] = *x; *x = s[int(*x)]; }\n" + RUN
    (kernel,) = build(cuda_request(source)).report.kernels
    assert (kernel.name, kernel.shared_bytes, kernel.spill_bytes) == ("k(float*)", 256, 0) and kernel.registers > 0


@pytest.mark.parametrize(("arch", "built_for"), [("8.0", 800), ("8.6", 800), ("9.0", 900)])
def test_resources_are_those_for_the_judging_gpu(build, cuda_request, arch, built_for):
    source = (
        "#ifdef __CUDA_ARCH__\n#define SIZE __CUDA_ARCH__\n#else\n#define SIZE 1\n#endif\n"
        "__global__ void k(float* x) { __shared__ float s[SIZE]; s[threadIdx.x] = *x; *x = s[int(*x)]; }\n" + RUN
    )
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (90, 80, 89)]
    (kernel,) = build(cuda_request(source, cuda_cflags=flags), arch=arch).report.kernels
    assert kernel.shared_bytes == 4 * built_for


def test_a_change_to_one_side_compiles_that_side_alone(build, cuda_request, scripts):
    new = uuid.uuid4().int % 10**9

    def compilers(value, blocks):
        scripts.clear()
        assert build(cuda_request(KERNEL.replace("= 1", value) + RUN.replace("<1,", f"<{blocks},"))).reply.ok
        return ["nvcc" if "/nvcc " in script else "c++" for script in scripts if " -c " in script]

    assert set(compilers(f"= {new}", new)) == {"nvcc", "c++"}
    assert compilers(f"=\n\n-{new}", new) == ["nvcc"]
    assert compilers(f"= {new}", new + 1) == ["c++"]


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (KERNEL.replace("threadIdx", "thraedIdx") + RUN, "thraedIdx"),
        (RUN.replace("k<<<1, 1>>>", "at::cuda::getCurrentCUDAStream"), "#include <ATen/cuda/CUDAContext.h>"),
    ],
)
def test_a_real_error_comes_from_the_first_try(build, cuda_request, source, advice):
    request = cuda_request(source)
    outcome = build(request)
    feedback, diagnostics = explain(outcome.log, request, f'# A candidate\nsource = """\n{source}"""')
    assert (outcome.report.ok, outcome.report.reason, diagnostics[0].line) == (False, None, 3)
    assert advice in feedback


@pytest.mark.parametrize("condition", ["1", "defined(__CUDA_ARCH__)"])
def test_an_error_of_nvccs_preprocessors_is_told_once(build, cuda_request, condition):
    request = cuda_request(KERNEL.replace("x[", f"\n#if {condition}\n#error too wide\n#endif\nx[") + RUN)
    outcome = build(request)
    assert explain(outcome.log, request, "")[0].count("#error too wide\n") == 1, outcome.log
    assert outcome.report.path != "stock"


@pytest.mark.parametrize(("own", "is_added"), [([], True), (["-t", "1"], False), (["--threads=4"], False)])
def test_nvcc_gets_two_threads_unless_the_candidate_chose(build, cuda_request, scripts, own, is_added):
    outcome = build(cuda_request(KERNEL.replace("= 1", f"= {uuid.uuid4().int % 10**9}") + RUN, cuda_cflags=own))
    assert (outcome.report.ok, outcome.report.path) == (True, "split") and "redefinition" not in outcome.log
    assert any("--threads=2" in script for script in scripts) == is_added


@pytest.mark.parametrize("case", STOCK_REFUSES)
def test_what_stock_refuses_is_refused(build, cuda_request, case):
    report = build(cuda_request(STOCK_REFUSES[case])).report
    assert not report.ok and report.path != "stock", report.reason


@pytest.mark.gpu
def test_stock_does_refuse_those(build, cuda_request):
    """It needs no GPU, but minutes of many cores, which a GPU machine has."""
    with ThreadPoolExecutor(len(STOCK_REFUSES)) as pool:
        outcomes = pool.map(lambda source: build(cuda_request(source), mode="stock"), STOCK_REFUSES.values())
    assert not [case for case, outcome in zip(STOCK_REFUSES, outcomes, strict=True) if outcome.report.ok]


def test_what_cannot_be_split_is_built_whole(build, cuda_request):
    source = (
        "template <class F> __global__ void k(F f) { f(); }\n"
        "void run(torch::Tensor x) { float* p = x.data_ptr<float>(); k<<<1, 1>>>([=] __device__ { *p = 1; }); }"
    )
    report = build(cuda_request(source, cuda_cflags=["--extended-lambda"])).report
    assert (report.ok, report.path, len(report.kernels)) == (True, "lean", 1) and "lambda" in report.reason


def test_the_driver_library_links_without_a_driver(build, cuda_request):
    report = build(cuda_request("void run(torch::Tensor x) { cuInit(0); }", ldflags=["-lcuda"])).report
    assert (report.ok, report.path) == (True, "split"), report.reason


def test_our_header_is_on_the_include_path(build, cuda_request):
    source = (
        "#include <kernelloop/rng.cuh>\n"
        "__global__ void k(float* x, kernelloop::Draws noise) { *x = noise.randn(0, 0); }\n"
        "void run(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<float>(), kernelloop::reserve_draws(1, 1)); }"
    )
    report = build(cuda_request(source)).report
    assert (report.ok, report.path) == (True, "split"), report.reason


@pytest.mark.parametrize(
    ("flag", "arch", "message"),
    [
        ("--use-fast-maths", "9.0", "Unknown option '--use-fast-maths'"),
        ("-gencode=arch=compute_89,code=sm_89", "9.0", "another GPU (sm_89)"),
        ("-arch=sm_20", None, "Remove it"),
        ("-std=c++14", None, "Remove the flag -std=c++14"),
    ],
)
def test_a_bad_flag_is_named_without_a_stock_build(build, cuda_request, flag, arch, message):
    request = cuda_request(KERNEL + RUN, cuda_cflags=[flag])
    outcome = build(request, arch=arch)
    assert outcome.report.path != "stock" and message in explain(outcome.log, request, "")[0]


def test_the_assemblers_notes_on_speed_are_passed_on(build, source_request):
    flags = ["-gencode=arch=compute_90a,code=sm_90a"]
    report = build(source_request("serialised.cu", cuda_cflags=flags, is_python_module=False)).report
    assert report.ok and any("serialized" in note for note in report.notes), report


TEMPLATE = "template <int N> __global__ void k(float* x) { *x = N + NEW; }\n"
LAUNCHER = "template <int N> void go() { constexpr int M = N + 1; k<M><<<1, 1>>>(nullptr); }\n"


@pytest.mark.parametrize(
    ("before", "body", "instances", "runs_of_nvcc"),
    [
        (f"namespace {{ {LAUNCHER} }}", "const int n = x.size(0), m = 2; if (n > m) go<1>(); else go<4>();", [2, 5], 1),
        ("#define GO(N, n) k<N><<<n, 1>>>(nullptr)\n", "const int n = x.size(0); const int B = 3; GO(B, n);", [3], 1),
        ("struct S { static void f() { k<6><<<1, 1>>>(nullptr); } };\n", "S::f(); k<7><<<1, 1>>>(nullptr);", [6, 7], 1),
        ("", "enum { LOCAL = 8 }; k<LOCAL><<<1, 1>>>(nullptr);", [8], 2),
        ("constexpr int B = 1;\n", "enum { B = 9 }; k<B><<<1, 1>>>(nullptr);", [9], 2),
    ],
    ids=["launcher", "macro", "no guess", "guess fails", "wrong guess"],
)
def test_kernel_templates_get_their_instances_guessed_or_not(
    build, cuda_request, scripts, before, body, instances, runs_of_nvcc
):
    source = f"{TEMPLATE.replace('NEW', str(uuid.uuid4().int % 10**9))}{before}void run(torch::Tensor x) {{ {body} }}"
    report = build(cuda_request(source)).report
    assert report.path == "split", report.reason
    assert sorted(int(re.search(r"<(\d)>", kernel.name)[1]) for kernel in report.kernels) == instances
    assert sum("-DKERNELLOOP_DEVICE_UNIT" in script for script in scripts) == runs_of_nvcc
