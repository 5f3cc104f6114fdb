"""The parser and the splitter, as text in and text out."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelloop.sandbox.compile.source.declarations import DeclarationKind, Macros, parse
from kernelloop.sandbox.compile.source.effort import Unsplittable
from kernelloop.sandbox.compile.source.split import Split
from kernelloop.sandbox.compile.source.tokens import tokenize

FEATURES = (Path(__file__).with_name("sources") / "features.cu").read_text()


@pytest.mark.parametrize(
    ("source", "kind", "names"),
    [
        ("__global__ void __launch_bounds__(128, 2) k(float* x) { }", DeclarationKind.KERNEL, {"k"}),
        ("template <class T, int N = (3 > 2)> __global__ void k(T x) {}", DeclarationKind.KERNEL, {"k"}),
        ("template <> __global__ void k<float>(float x) {}", DeclarationKind.KERNEL, {"k"}),
        ('#define K extern "C" __global__\nK void k() {}', DeclarationKind.KERNEL, {"k"}),
        ("#define B(n) __launch_bounds__(n)\n__global__ void B(4) k() {}", DeclarationKind.KERNEL, {"k"}),
        (
            "__device__ float2 operator+(float2 a, float2 b) { return a; }",
            DeclarationKind.DEVICE_FUNCTION,
            {"operator"},
        ),
        ("__device__ auto f(int a) -> decltype(a) { return '}'; }", DeclarationKind.DEVICE_FUNCTION, {"f"}),
        ("__constant__ float a[3] = {1, 2, 3}, b;", DeclarationKind.DEVICE_VARIABLE, {"a", "b"}),
        ("__host__ __device__ int f() { return 1'000; }", DeclarationKind.SHARED, {"f"}),
        ("struct __align__(16) S : Base<int, 2> { int x; };", DeclarationKind.SHARED, {"S"}),
        ("typedef struct { int x; } S;", DeclarationKind.SHARED, {"S"}),
        ("typedef void (*Callback)(int);", DeclarationKind.SHARED, {"Callback"}),
        ("enum E : int { A = 1, B };", DeclarationKind.SHARED, {"E", "A", "B"}),
        ("constexpr int A = 1 << 4, B = A < 3 ? 1 : 2;", DeclarationKind.SHARED, {"A", "B"}),
        ("static std::map<int, std::vector<int>> seen;", DeclarationKind.HOST, {"seen"}),
        ("S::S(int a) : x{a}, y(a) { /* } */ }", DeclarationKind.HOST, {"S"}),
        ('torch::Tensor f() { return R"x(})x"; }', DeclarationKind.HOST, {"f"}),
    ],
)
def test_declarations(source, kind, names):
    tokens = tokenize(source + "\nint next;")
    *_, found, following = parse(tokens, Macros(tokens))
    assert (found.kind, found.declares(), following.declares()) == (kind, names, {"next"})


def test_each_side_gets_only_what_it_needs():
    split = Split(FEATURES)
    host, device = split.host.text, split.device().text
    for word in ("<<<", "wmma", "threadIdx", "__fmaf_rn", "<mma.h>"):
        assert word not in host and word in FEATURES
    for word in ("torch::Tensor", "PYBIND11_MODULE", "<cublas_v2.h>"):
        assert word not in device and word in host


def test_both_units_keep_the_line_numbers():
    split = Split(FEATURES)
    for unit, word in ((split.host, "cublasSscal"), (split.device(), "store_matrix_sync")):
        assert unit.text.partition(word)[0].count("\n") == FEATURES.partition(word)[0].count("\n")


def test_a_macro_defined_in_a_kernel_reaches_the_host():
    source = "__global__ void k() {\n#define N 4\n int a[N];\n}\nvoid run() { k<<<N, 1>>>(); }"
    assert "#define N 4" in Split(source).host.text


def test_instances_come_from_the_host_objects_symbols():
    split = Split("template <class T> __global__ void k(T*) {}\nstruct Only {};\nvoid run() { k<Only><<<1, 1>>>(0); }")
    text = split.device(["void k<Only>(Only*)", "run()", "void other<int>(int)"]).text
    assert "&::k<Only>" in text and "struct Only" in text and "other" not in text


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("void f() { auto g = [] __device__ (int) {}; }", "device lambda"),
        ("__managed__ int x;", "__managed__"),
        ("#ifdef __CUDACC__\n#endif", "__CUDACC__"),
        ("#define K(n) __global__ void n() {}\nK(a)", "macro K"),
        ("#if A\nvoid f() {\n#else\nvoid g() {\n#endif\n}", "#if"),
        ("__global__ void k() {}\nvoid f() { k(); }", "without <<<"),
        ("void k() {}\nvoid f() { k<<<1, 1>>>(); }", "not a kernel"),
        ("void f() {", "balance"),
        ("#undef __CUDA_NO_HALF_OPERATORS__\n#include <torch/extension.h>", "changes what headers declare"),
    ],
)
def test_refuses_what_it_cannot_be_sure_of(source, reason):
    with pytest.raises(Unsplittable, match=reason):
        Split(source)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, len(FEATURES)), st.integers(0, 12), st.text('{}()<>;#"\n\\:=,a ', max_size=3)),
        max_size=3,
    )
)
def test_damaged_source_is_split_or_refused_and_never_crashes(damage):
    source = FEATURES
    for start, length, text in damage:
        source = source[:start] + text + source[start + length :]
    with contextlib.suppress(Unsplittable):
        split = Split(source)
        assert split.host.text.count("\n") == source.count("\n")
        split.guessed_device()
        split.device(["void ops::combine_kernel<float, (Mode)0, 3>(float const*, float*, int)"])
