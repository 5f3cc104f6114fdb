"""A CUDA source with headers of its own is built as fast as a single file."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.sandbox.compile.diagnostics import parse_errors
from kernelloop.sandbox.compile.request import BuildRequest
from kernelloop.sandbox.compile.source.effort import Unsplittable
from kernelloop.sandbox.compile.source.own_headers import flattened

FILES = {
    "launch.h": "// Licence.\n#ifndef LAUNCH_H\n#define LAUNCH_H\n#include <torch/extension.h>\n"
    "void run(torch::Tensor x);\n#endif  // LAUNCH_H\n",
    "parts/fill.cuh": '#pragma once\n#include "../launch.h"\n'
    "__global__ void fill(float* x) {\n  x[threadIdx.x] = 1;\n}\n",
    "kernel.cu": '#include "launch.h"\n#include "parts/fill.cuh"\n'
    "void run(torch::Tensor x) {\n  fill<<<1, 32>>>(x.data_ptr<float>());\n}\n",
    "main.cpp": '#include <torch/extension.h>\n#include "launch.h"\n'
    'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }\n',
}


def request_with(old="", new=""):
    files = {name: text.replace(old, new) if old else text for name, text in FILES.items()}
    return BuildRequest(name="several", files=files, sources=["kernel.cu", "main.cpp"])


@pytest.mark.nvcc
def test_it_is_split_and_its_errors_stay_in_their_files(build, import_built):
    outcome = build(request_with(), arch="9.0")
    assert outcome.report.path in ("split", "lean") and "not split" not in (outcome.report.reason or "")
    assert hasattr(import_built(outcome), "run")
    for old, new, place in [
        ("] = 1;", "] = 1 1;", ("parts/fill.cuh", 4)),
        ("<float>());", "<float>()) 1;", ("kernel.cu", 4)),
    ]:
        assert parse_errors(build(request_with(old, new), arch="9.0").log)[0].places[0] == place


GUARDS = [
    "#pragma once\n{body}",
    "#ifndef G{n}\n#define G{n}\n{body}#endif\n",
    "{body}",
    "#ifndef G{n}\n#define G{n}\n#endif\n{body}",
]
pieces = st.lists(
    st.tuples(st.sampled_from(["{}", "#if 0\n{}#endif\n", "/*\n{}*/\n", "{}x\n"]), st.integers(1, 3)), max_size=3
)


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from(GUARDS), pieces), min_size=4, max_size=4))
def test_the_preprocessor_sees_no_difference(tmp_path_factory, plans):
    def text(n, guard, includes):
        body = "".join(around.format(f'#include "{other}.h"\n') for around, other in includes if other > n)
        return (guard if n else "{body}").format(n=n, body=f"{body}word{n}\n")

    files, folder = {f"{n}.h": text(n, *plan) for n, plan in enumerate(plans)}, tmp_path_factory.mktemp("headers")
    try:
        files["flat.h"] = "\n".join(flattened("0.h", files, []).lines)
    except Unsplittable:
        assert any("#if 0" in each or "/*" in each for each in files.values())
        return
    for name, content in files.items():
        (folder / name).write_text(content)
    words = [subprocess.check_output(["cpp", "-P", name], cwd=folder).split() for name in ("0.h", "flat.h")]
    assert words[0] == words[1]
