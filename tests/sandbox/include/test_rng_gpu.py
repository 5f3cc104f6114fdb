"""The header and its Triton counterpart against torch's own kernels, bit for bit."""

import itertools

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.gpu

SEED = 0xF234_5678_9ABC_DEF1
# The stream crosses a 32-bit boundary of the Philox counter during most tests.
OFFSET = 4 * 2**32 - 8
SIZES = [0, 1, 255, 4096, 4098, 4100, 300_001, 1_200_002, 2_500_004, 3_000_000]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
P = 0.3
TORCH_DRAWS = {
    "rand": lambda n, dtype: torch.rand(n, dtype=dtype, device="cuda"),
    "randn": lambda n, dtype: torch.randn(n, dtype=dtype, device="cuda"),
    "exponential": lambda n, dtype: torch.empty(n, dtype=dtype, device="cuda").exponential_(),
    "bernoulli": lambda n, dtype: torch.empty(n, dtype=dtype, device="cuda").bernoulli_(P),
}


def from_start(draw):
    torch.cuda.init()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator.manual_seed(SEED)
    generator.set_offset(OFFSET)
    return draw(), generator.get_offset() - OFFSET


def differences(label, theirs, ours):
    """Runs both from one generator state, and describes every way in which they part."""
    (expected, their_length), (actual, our_length) = from_start(theirs), from_start(ours)
    found = [] if their_length == our_length else [f"{label}: torch moved {their_length}, we moved {our_length}"]
    for call, (want, got) in enumerate(zip(expected, actual, strict=True)):
        want, got = want.flatten(), got.to(want.dtype)
        if (wrong := (want != got) | (want.signbit() != got.signbit())).any():
            at = int(wrong.to(torch.uint8).argmax())
            found.append(
                f"{label} call {call}: {int(wrong.count_nonzero())} of {want.numel()} differ, by up to "
                f"{float((want - got).abs().max()):.3g}; from {at}: {want[at : at + 3].tolist()} "
                f"against our {got[at : at + 3].tolist()}"
            )
    return found


def compare_draws(rng, kind, numel, dtype, calls=2):
    def ours():
        draws = rng.reserve_draws(numel, calls, dtype)
        return [rng.fill(kind, draws, numel, call, P) for call in range(calls)]

    draw = TORCH_DRAWS[kind.removesuffix("4")]
    return differences(f"{kind} {dtype} {numel}", lambda: [draw(numel, dtype) for _ in range(calls)], ours)


def compare_dropout(rng, kind, x, p):
    def ours():
        mask = rng.reserve_dropout(x, p, 2)
        return [rng.fill(kind, mask, x.numel(), call) for call in range(2)]

    def in_memory_order(y):
        return y.as_strided((y.numel(),), (1,))

    label = f"{kind} p={p} {x.dtype} {list(x.shape)} strides {x.stride()} at {x.storage_offset()}"
    return differences(label, lambda: [in_memory_order(F.dropout(x, p)) for _ in range(2)], ours)


def assert_none(found):
    lines = list(itertools.chain.from_iterable(found))
    if lines:
        pytest.fail(f"{len(lines)} differences:\n" + "\n".join(lines[:: len(lines) // 12 + 1]), pytrace=False)


@pytest.mark.parametrize("kind", TORCH_DRAWS)
def test_draws(rng, kind):
    assert_none(compare_draws(rng, kind, numel, dtype) for numel in SIZES for dtype in DTYPES)


@pytest.mark.parametrize("rng", ["header", "fast_math"], indirect=True)
def test_float64_and_groups_of_four(rng):
    cases = [(kind, torch.float64) for kind in TORCH_DRAWS]
    cases += itertools.product(["rand4", "randn4"], [torch.float32, torch.float16, torch.float64])
    assert_none(compare_draws(rng, kind, numel, dtype) for kind, dtype in cases for numel in SIZES)
    inputs = [torch.ones(numel, dtype=dtype, device="cuda") for numel in SIZES for dtype in DTYPES]
    assert_none(compare_dropout(rng, "keep4", x, P) for x in inputs)


# At the limit of one launch, just past it, and where one half must be split again and the other not.
@pytest.mark.parametrize("numel", [2**29, 2**29 + 1, 2**30 + 1])
def test_tensors_over_two_gibibytes(rng, numel):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * numel:
        pytest.skip("needs more GPU memory")
    try:
        assert_none([compare_draws(rng, "randn", numel, torch.float32, calls=1)])
    finally:
        torch.cuda.empty_cache()


def test_bernoulli_of_a_tensor(rng):
    def compare(numel):
        def ours():
            draws = rng.reserve_bernoulli(numel, 2)
            return [rng.fill("bernoulli", draws, numel, call, P) for call in range(2)]

        p = torch.full((numel,), P, device="cuda")
        return differences(f"bernoulli {numel}", lambda: [torch.bernoulli(p) for _ in range(2)], ours)

    assert_none(map(compare, SIZES))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout(rng, dtype):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, device="cuda")

    inputs = [ones(numel) for numel in SIZES]
    inputs += [ones(1_200_000 + shift)[shift:] for shift in (1, 2, 4)]
    inputs += [ones(1000, 640).t(), ones(1000, 1280)[:, ::2]]
    cases = [(x, P) for x in inputs] + [(ones(4096), p) for p in (0.0, 0.1, 0.9, 1.0)]
    assert_none(compare_dropout(rng, "keep", x, p) for x, p in cases)


def mixed_loop(rng):
    """A loop over different draws, between two of torch's own: as torch runs it, and as we do."""
    x = torch.ones(1_200_000, device="cuda")

    def theirs():
        before = torch.rand(5, device="cuda")
        loop = [part for _ in range(3) for part in (torch.randn(1000, device="cuda"), F.dropout(x, P))]
        return [before, *loop, torch.rand(5, device="cuda")]

    def ours():
        before = torch.rand(5, device="cuda")
        noise, mask = rng.repeat(3, rng.reserve_draws(1000), rng.reserve_dropout(x, P))
        loop = [
            part for i in range(3) for part in (rng.fill("randn", noise, 1000, i), rng.fill("keep", mask, len(x), i))
        ]
        return [before, *loop, torch.rand(5, device="cuda")]

    return theirs, ours


def test_a_loop_over_different_draws(rng):
    assert_none([differences("loop", *mixed_loop(rng))])


def test_every_replay_of_a_graph_draws_anew(rng):
    theirs, ours = mixed_loop(rng)
    ours()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = ours()

    def replay():
        graph.replay()
        return [output.clone() for output in outputs]

    assert_none([differences("graph", lambda: theirs() + theirs(), lambda: replay() + replay())])
