"""Reading flags and architectures, and what is refused before any compiler runs."""

import pytest
from kernelloop.sandbox.compile.builder import Builder
from kernelloop.sandbox.compile.request import BuildRequest
from kernelloop.sandbox.compile.toolchain import compilers as toolchain
from kernelloop.sandbox.compile.toolchain.flags import read_flags
from kernelloop.sandbox.compile.toolchain.targets import choose_targets, pin_native, wrong_gpu
from pydantic import ValidationError

from kernelloop.errors import ToolchainError


@pytest.fixture(scope="module")
def tools():
    return toolchain.find_toolchain()


def test_empty_flags_vanish_and_joined_ones_part(cuda_request, tools):
    messy = cuda_request("", cflags=["", " -O3 -D  N=4"], cuda_cflags=["", "-O3 --use_fast_math"], ldflags=[""])
    clean = cuda_request("", cflags=["-O3", "-DN=4"], cuda_cflags=["-O3", "--use_fast_math"])
    assert read_flags(messy, tools) == read_flags(clean, tools)
    assert read_flags(messy, tools).cacheable


def test_host_code_gets_what_nvcc_would_pass_on(cuda_request, tools):
    flags = ["-O2", "-Xptxas", "-O1,-v", "-Xcompiler=-fopenmp,-march=native", "-DA=1", "-lineinfo"]
    found = read_flags(cuda_request("", cuda_cflags=flags), tools)
    assert found.nvcc_host[-5:] == ["-O2", "-fopenmp", "-march=native", "-DA=1", tools.standard]
    assert found.cacheable and found.machine


@pytest.mark.parametrize(
    "fields",
    [
        {"cflags": ["-fplugin=x.so"]},
        {"cflags": ["-O2; true"]},
        {"cflags": ["-DA=$HOME"]},
        {"cflags": ["@options"]},
        {"cflags": ["-Wl,-T,script"]},
        {"cflags": ["-I/somewhere"]},
        {"cuda_cflags": ["-Xcompiler", "-wrapper"]},
        {"cuda_cflags": ["-Xptxas", "--options-file=x"]},
        {"cuda_cflags": ["-rdc=true"]},
        {"ldflags": ["/somewhere/lib.a"]},
        {"include_paths": ["/somewhere"]},
    ],
)
def test_unusual_flags_are_not_cached(cuda_request, tools, fields):
    assert not read_flags(cuda_request("", **fields), tools).cacheable


@pytest.mark.parametrize(
    ("fields", "runs"),
    [
        ({}, True),
        ({"cuda_cflags": ["-arch=sm_80"]}, True),
        ({"cuda_cflags": ["-arch", "sm_90a"]}, True),
        ({"cuda_cflags": ["-gencode", "arch=compute_80,code=[sm_80,compute_80]"]}, True),
        ({"cuda_cflags": ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90"]}, True),
        ({"arch_list": "8.0+PTX"}, True),
        ({"cuda_cflags": ["-gencode=arch=compute_80,code=sm_80"]}, False),
        ({"cuda_cflags": ["-arch=compute_80", "-code=sm_80"]}, False),
        ({"cuda_cflags": ["-arch=sm_120"]}, False),
        ({"arch_list": "8.6;8.9"}, False),
    ],
)
def test_a_flag_for_another_gpu_is_named(cuda_request, fields, runs):
    request = cuda_request("", **fields)
    fault = wrong_gpu(request, choose_targets(request, "9.0"), "9.0")
    assert fault is None if runs else "another GPU" in fault and "sm_90" in fault


def test_native_means_the_judging_gpu(cuda_request):
    request = cuda_request("", cuda_cflags=["-arch", "native", "-Xcompiler", "-march=native"])
    assert pin_native(request, "8.9").cuda_cflags == ["-arch", "sm_89", "-Xcompiler", "-march=native"]


@pytest.mark.parametrize("path", ["../a.cpp", "/a.cpp", "a/../../b.cpp", "-o.cpp", "a\n.cpp", ""])
def test_files_stay_inside_the_request(path):
    with pytest.raises(ValidationError):
        BuildRequest(name="a", files={path: ""}, sources=[path])


def test_a_missing_compiler_is_named(source_request, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ToolchainError, match=r"no-such-compiler.*apt install g\+\+"):
        Builder(tmp_path).build(source_request("bindings.cpp"), into=tmp_path, arch=None)


@pytest.mark.nvcc
def test_a_missing_toolkit_is_named(cuda_request, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"needs nvcc.*CUDA_HOME"):
        Builder(tmp_path).build(cuda_request(""), into=tmp_path, arch=None)
