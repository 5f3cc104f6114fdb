"""Errors land on the candidate's own line, however Python spelled the source."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.sandbox.compile.diagnostics import explain
from kernelloop.sandbox.compile.request import BuildRequest

SPELLINGS = {
    "plain": 'source = """\nvoid f() {\n  printf("a\\\\n");\n  int a = oops;\n}\n"""',
    "raw": 'source = r"""\nvoid f() {\n  printf("a\\n", oops);\n}\n"""',
    "first line": 'source = """int a = oops;\nint b = 2;\n"""',
    "f-string": 'N = 4\nsource = f"""\nvoid f() {{\n  int a[{N}];\n  if (a[{N} - 1]) {{ oops({N * 1000}); }}\n}}\n"""',
    "adjacent": 'source = (\n    "void f() {\\n"\n    "  int a = oops;\\n"\n    "}\\n"\n)',
    "joined out of order": 'b = """\nvoid g() {\n  int count = oops;\n}\n"""\n'
    'a = """\nvoid f() {\n  int other = 1;\n}\n"""\nsource = a + b',
    "replaced": 'source = """\nvoid f() {\n  TYPE value = oops * SIZE;\n}\n"""'
    '.replace("TYPE", "float").replace("SIZE", "128")',
    "percent": 'source = """\nvoid f() {\n  int a = oops %% %d;\n}\n""" % 7',
    "one line": 'import os\nsource = "void f() { int a = oops; }"',
}


def line_of(word, text):
    return text[: text.rindex(word)].count("\n") + 1


@pytest.mark.parametrize("log", ["cuda.cu({}): error: no good", "cuda.cu:{}:7: error: no good"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(cuda_request, spelling, log):
    candidate = f"# A comment\n\n{SPELLINGS[spelling]}\n"
    exec(candidate, names := {})
    request = cuda_request(names["source"])
    feedback, (diagnostic,) = explain(log.format(line_of("oops", request.files["cuda.cu"])), request, candidate)
    assert diagnostic.line == line_of("oops", candidate)
    assert f"line {diagnostic.line}: no good\n    {candidate.splitlines()[diagnostic.line - 1].strip()}" in feedback


def test_a_repeated_line_is_told_apart_by_its_neighbours():
    source = "void f() {\n  int a = oops;\n}\nvoid g() {\n  int a = oops;\n}\n"
    request = BuildRequest(name="bare", files={"kernel.cu": source}, sources=["kernel.cu"])
    assert explain("kernel.cu(5): error: no good", request, source)[1][0].line == 5


def test_an_error_inside_a_header_points_at_the_use(cuda_request):
    source = "void f() {\n  TORCH_CHECK(x y);\n}"
    log = "/torch/Exception.h:9:1: error: expected ')'\ncuda.cu:5:3: note: in expansion of macro 'TORCH_CHECK'"
    assert explain(log, cuda_request(source), f'source = """\n{source}"""')[1][0].line == 3


def test_an_undeclared_function_points_at_the_list(cuda_request):
    log = "main.cpp:4:41: error: 'run' was not declared in this scope"
    feedback, (diagnostic,) = explain(log, cuda_request(""), 'load_inline(\n  functions=["run"],\n)')
    assert diagnostic.line == 2 and "cpp_sources" in feedback


def test_feedback_stays_short(cuda_request):
    log = "\n".join(f"cuda.cu(4): error: fault {number} {'x' * 900}" for number in range(500))
    assert len(explain(log, cuda_request("int a;"), "int a;")[0]) < 3000


@given(st.text("cuda.cu(0123456789):ero \n", max_size=80), st.integers(0, 10**12), st.text(max_size=80))
def test_any_log_gets_feedback_and_lines_that_exist(cuda_request, noise, line, source):
    request = cuda_request(source)
    feedback, diagnostics = explain(f"{noise}\ncuda.cu({line}): error: no good", request, source)
    assert "no good" in feedback
    assert all(found.line is None or 1 <= found.line <= source.count("\n") + 1 for found in diagnostics)
