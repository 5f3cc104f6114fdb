"""C++ for the CPU: the binding against stock's, and `load_inline` as a runner sees it."""

import runpy
import sys
import threading
import uuid
import warnings
from contextlib import contextmanager

import numpy
import pytest
import torch
from kernelloop.sandbox.compile import intercept
from kernelloop.sandbox.compile.builder import Builder
from kernelloop.sandbox.compile.request import BuildReply, BuildRequest

X = torch.arange(3.0)
CALLS = [
    ("same", X), ("same", torch.nn.Parameter(X)), ("same", None), ("same",), ("same", X, X), ("nothing",),
    ("numbers", 1, 2**40, 0.1, 3, True, 4), ("numbers", 1.5, 2, 3, 4, True, 5), ("numbers", 2**31, 2, 3, 4, True, 5),
    ("numbers", numpy.int32(1), torch.tensor(2), numpy.float32(3), X[1], 1, 5), ("numbers", 1, 2, 3, 4, True, -1),
    ("text",), ("text", "é"), ("text", b"bytes"), ("text", 1),
    ("lists", (1, 2), X.shape, [X]), ("lists", "12", [], []), ("lists", [1], [1.5], []),
    ("holes", [X, None]), ("holes", (None,)), ("holes", []), ("holes", [1]), ("holes", None),
    ("maybe",), ("maybe", X), ("maybe", X, None), ("several", X), ("undefined",),
    ("area", (2, 3)), ("area", [2, 3]), ("area", (2,)), ("area", 2),
    ("make", torch.float64, torch.device("cpu"), True), ("make", torch.int32, torch.device("cpu"), True),
    ("make", torch.half, "cpu", False), ("overloaded", 1), ("overloaded", 1.0), ("overloaded", "1"),
    *((name, how) for name in ("fail", "fail_bare") for how in range(6)),
]  # fmt: skip


@pytest.fixture(scope="module")
def modules(build, source_request, import_built):
    fast, stock = (build(source_request("bindings.cpp"), mode=mode) for mode in ("fast", "stock"))
    assert (fast.report.path, stock.report.path) == ("lean", "stock"), fast.report.reason
    return import_built(fast), import_built(stock)


@pytest.fixture
def reports():
    return []


@pytest.fixture
def load_inline(install, build, reports):
    def ask(request):
        outcome = build(request)
        reports.append(outcome.report)
        return outcome.reply

    return install(ask).load_inline


def observe(module, name, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = getattr(module, name)(*args)
        except Exception as error:
            return type(error), str(error).partition("\nException raised from")[0]
    return type(result), repr(result), [str(warning.message).partition(" (Triggered")[0] for warning in caught]


@pytest.mark.parametrize("call", CALLS, ids=[call[0] for call in CALLS])
def test_calls_behave_as_under_stock(modules, call):
    assert observe(modules[0], *call) == observe(modules[1], *call)


def test_the_module_looks_as_under_stock(modules):
    def looks(module):
        public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        return module.__doc__, {name: (type(value), value.__doc__) for name, value in public.items()}

    assert looks(modules[0]) == looks(modules[1])


def test_tensors_keep_their_identity_and_are_released(modules):
    x = torch.zeros(2)
    assert modules[0].add_in_place(x, 2) is x and modules[0].maybe(n=2, x=x) is x
    assert x.tolist() == [2, 2] and x._use_count() == 1


def test_the_kernel_library_needs_no_full_headers(load_inline, reports):
    runpy.run_module("kernelloop.ops.cpu_extension")
    assert [each.path for each in reports] == ["lean"], reports[0].reason


@pytest.mark.parametrize("name", ["runpy", "no_such_module"])
def test_as_under_stock_an_extension_displaces_no_module_of_its_name(load_inline, name):
    before = sys.modules.get(name)
    assert load_inline(name, "int f() { return 7; }", functions="f").f() == 7 and sys.modules.get(name) is before


def test_load_inline_twice_under_one_name(load_inline):
    first, again, second = (
        load_inline("twice", f"int f() {{ return {n}; }}", functions="f", extra_cflags=[""]) for n in (1, 1, 2)
    )
    assert (first.f(), second.f(), second.__name__) == (1, 2, "twice_v1")
    assert again is first and intercept.loaded_modules()[-2:] == [first, second]


def test_load_carries_the_candidates_headers(install, build, tmp_path):
    (tmp_path / "my include").mkdir()
    (tmp_path / "my include/answer.h").write_text("inline int answer() { return 42; }")
    (tmp_path / "a.cpp").write_text(
        '#include <torch/extension.h>\n#include "answer.h"\n'
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("answer", answer); }'
    )
    load = install(lambda request: build(request).reply).load
    assert load("carried", [tmp_path / "a.cpp"], extra_include_paths=[str(tmp_path / "my include")]).answer() == 42


def test_a_stand_in_cannot_be_caught_as_an_exception(install):
    stand_in = install(lambda _: BuildReply(ok=True), load=False).load_inline("unloaded", "", functions=["f"])
    with pytest.raises(intercept.StandInCalled) as raised:
        stand_in.f()
    assert not isinstance(raised.value, Exception)


@pytest.mark.parametrize(
    ("source", "functions", "message"),
    [
        ("int f() { return cuont; }", ["f"], "'cuont' was not declared"),
        ("int f(int); int f(long) = delete;", None, "no Python module"),
        ("int f(int); int f(float);", ["f"], "unresolved overloaded"),
        ("int f(); PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}", ["f"], "redefinition of"),
        ("int f(int);", ["f"], r"undefined symbol: f\(int\)"),
    ],
)
def test_failures_raise_as_runtime_errors(load_inline, reports, source, functions, message):
    with pytest.raises(RuntimeError, match=message):
        load_inline("broken", source, functions=functions)
    assert reports[0].path == "lean"


def test_operators_indexing_and_threads_need_no_full_headers(load_inline, reports):
    source = """torch::Tensor f(torch::Tensor x, torch::Tensor order) {
      auto y = torch::relu(x).index({order}).contiguous();
      float* data = y.data_ptr<float>();
      at::parallel_for(0, y.numel(), 1, [&](int64_t i, int64_t end) { for (; i < end; ++i) data[i] += 1; });
      return y;
    }"""
    assert load_inline("ops", source, functions="f").f(X - 1, torch.tensor([2, 0])).tolist() == [2, 1]
    assert reports[0].path == "lean", reports[0].reason


def test_what_the_lean_headers_lack_steps_down(load_inline, reports):
    """With the operator's header alone, the 1 in `var(x, 1)` would silently mean `unbiased`."""
    module = load_inline("rows", "at::Tensor f(at::Tensor x) { return at::var(x, 1); }", functions="f")
    assert module.f(torch.eye(3)).shape == (3,)
    assert reports[0].path == "full" and "var" in reports[0].reason


def bare_library(**fields):
    source = f'extern "C" int f() {{ return 1; }} // {uuid.uuid4()}'
    return BuildRequest(name="bare", files={"a.cpp": source}, sources=["a.cpp"], is_python_module=False, **fields)


def test_only_real_compiling_is_announced(build):
    entered = []

    @contextmanager
    def on_compile():
        entered.append(True)
        yield

    request = bare_library()
    reports = [build(request, on_compile=on_compile).report for _ in range(2)]
    assert [(report.ok, report.cached) for report in reports] == [(True, False), (True, True)] and entered == [True]


def test_a_cancelled_build_is_not_remembered(build):
    cancel, request = threading.Event(), bare_library()
    cancel.set()
    outcome = build(request, cancel=cancel)
    assert "cancelled" in outcome.reply.message and outcome.report.path == "none"
    assert build(request).reply.ok


@pytest.mark.slow
def test_an_unusual_flag_goes_to_stock_and_leaves_nothing_in_the_cache(tmp_path):
    outcome = Builder(tmp_path).build(bare_library(cflags=["-fno-rtti"]), into=tmp_path, arch=None)
    assert (outcome.report.ok, outcome.report.path, outcome.report.key) == (True, "stock", None)
    assert "-fno-rtti" in outcome.report.reason and not list(tmp_path.glob("builds/entries/*"))


def test_a_link_in_place_of_the_library_is_not_followed(build, tmp_path):
    private = tmp_path / "private.txt"
    private.write_text("private")
    outcome = build(bare_library(ldflags=[f"-o real.so; ln -s {private} bare.so; exit 0;"]))
    assert not outcome.reply.ok and not outcome.reply.folder


def test_a_module_that_is_bound_in_two_sources_builds(build, import_built):
    start = "#include <torch/extension.h>\n"
    files = {
        "kernels.cpp": start + 'int two() { return 2; }\nvoid bind(pybind11::module_& m) { m.def("two", &two); }',
        "main.cpp": start + "void bind(pybind11::module_& m); struct Settings {};\n"
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { pybind11::class_<Settings>(m, "Settings"); bind(m); }',
    }
    assert import_built(build(BuildRequest(name="two_sources", files=files, sources=[*files]))).two() == 2
