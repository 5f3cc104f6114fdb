"""A build that the machine spoils is no compile error, and is not remembered."""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from kernelloop.sandbox.compile.builder import Builder
from kernelloop.sandbox.compile.request import BuildRequest
from kernelloop.sandbox.compile.toolchain.compilers import find_toolchain
from kernelloop.sandbox.compile.toolchain.linking import list_symbols
from kernelloop.sandbox.isolation.layers import active_layers
from kernelloop.sandbox.machine_faults import Killed
from simulated_machine import on_machine

from kernelloop.settings import cache_folder


def plain(code="", **fields):
    text = (
        f'// {uuid.uuid4()}\n#include <vector>\n{code}\nextern "C" int size() {{ return std::vector<int>(3).size(); }}'
    )
    return BuildRequest(name="plain", files={"a.cpp": text}, sources=["a.cpp"], is_python_module=False, **fields)


def build_and_kill(build, request, program, number, **settings):
    """None if the program, with these words after it, was too quick to be caught."""
    name, *words = program.split()
    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(build, request, **settings)
        while not built.done():
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if child.name().endswith(name) and set(words) <= set(child.cmdline()):
                        child.send_signal(number)
    return built.exception() or (None if built.result().report.ok else built.result())


@pytest.mark.parametrize(
    ("program", "number", "mode"),
    [
        ("ld", signal.SIGKILL, "fast"),
        ("collect2", signal.SIGTERM, "fast"),
        ("cc1plus", signal.SIGTERM, "fast"),
        ("c++filt", signal.SIGKILL, "fast"),
        ("c++", signal.SIGKILL, "stock"),
        ("ninja", signal.SIGTERM, "stock"),
        ("ninja -v", signal.SIGKILL, "stock"),  # The build itself, which then has no last words.
    ],
)
def test_a_killed_tool_is_the_machines_fault(build, program, number, mode):
    assert build(plain()).report.ok
    for _ in range(20):
        if outcome := build_and_kill(build, request := plain(), program, number, mode=mode):
            break
    assert isinstance(outcome, Killed), outcome
    assert build(request, mode=mode).report.ok


@pytest.mark.nvcc
def test_so_is_a_killed_device_compiler(build, cuda_request):
    request = cuda_request(
        f"// {uuid.uuid4()}\n__global__ void k{uuid.uuid4().hex}() {{}}\nvoid run(torch::Tensor) {{}}"
    )
    assert isinstance(build_and_kill(build, request, "cicc", signal.SIGTERM), Killed)


@pytest.mark.parametrize("words", ["ld: No space left on device", "fatal error: Killed signal terminated program"])
def test_a_source_cannot_pass_its_error_off_as_the_machines(build, words):
    assert words in build(plain(f"#error {words}")).log


@pytest.mark.skipif("namespaces" not in active_layers(), reason="needs user namespaces")
@pytest.mark.slow
@pytest.mark.parametrize(
    "last_step", ["gcc -shared a.o", f"cat /dev/zero >rest 2>&-; {list_symbols(plain())}"], ids=["ld", "nm"]
)
def test_a_link_that_meets_a_full_disk_is_not_a_compile_error(tmp_path, last_step):
    script = (
        "import pathlib, sys\n"
        "from kernelloop.sandbox.compile.toolchain import compilers, job\n"
        "work = job.BuildJob(compilers.find_toolchain(), None, pathlib.Path(sys.argv[1]))\n"
        "folder = work.new_folder({'a.c': 'char big[5 << 20] = {1};', 'b.c': 'int b;'})\n"
        "assert work.run('gcc -c a.c && gcc -shared b.c -o plain.so', folder).ok\n"
        f"work.run({last_step!r}, folder)"
    )
    command = [*on_machine(f"small:8:{tmp_path}"), sys.executable, "-P", "-c", script, tmp_path]
    assert (
        "DiskFull: The disk that holds KERNELLOOP_CACHE" in subprocess.run(command, capture_output=True).stderr.decode()
    )


@pytest.mark.slow
def test_the_owners_header_folders_are_searched_and_part_of_the_key(tmp_path, write, monkeypatch):
    header = write("headers/kit/kit.h", "constexpr int wide = 1;")
    monkeypatch.setenv("KERNELLOOP_INCLUDE_PATH", str(tmp_path / "headers"))
    builder, request = Builder(cache_folder()), plain("#include <kit/kit.h>\nstatic_assert(wide == 1);")

    def report():
        return builder.build(request, into=tmp_path, arch=None).report

    assert [(each.ok, each.cached) for each in (report(), report())] == [(True, False), (True, True)]
    header.write_text("constexpr int wide = 2;")
    assert not report().ok


@pytest.mark.nvcc
def test_an_architecture_that_torch_refuses_is_refused(build, cuda_request):
    assert "9.0a" in find_toolchain().known_arches
    if "10.0f" in find_toolchain().known_arches:
        pytest.skip("this torch knows it")
    assert "-gencode=arch=compute_100f,code=sm_100f" in build(cuda_request("", arch_list="10.0f")).log


@pytest.mark.nvcc
@pytest.mark.parametrize("named", ["", "targets/x86_64-linux"])
def test_a_toolkit_is_found_where_conda_puts_it(tmp_path, write, monkeypatch, named):
    write("targets/x86_64-linux/include/cuda_runtime.h", "")
    for folder in ("bin", "targets/x86_64-linux/bin"):
        (tmp_path / folder).mkdir()
    shutil.copy(find_toolchain().nvcc, tmp_path / "bin")
    (tmp_path / "targets/x86_64-linux/bin/nvcc").symlink_to(tmp_path / "bin/nvcc")
    monkeypatch.setitem(os.environ, "CUDA_HOME", str(tmp_path / named))
    toolchain = find_toolchain()
    assert (toolchain.nvcc, toolchain.cuda_files) == (str(tmp_path / "bin/nvcc"), tmp_path / "targets/x86_64-linux")
