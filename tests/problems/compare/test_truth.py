"""The truth where torch has no fp64 form, and the roundings that a right kernel may make."""

import pytest
import torch
import torch.nn.functional as F
from kernelloop.problems.compare import wide_attention
from kernelloop.problems.compare.elements import worst_error
from kernelloop.problems.compare.oracle import Oracle, Rules
from kernelloop.problems.compare.wide_forms import FP64_FORMS
from kernelloop.problems.spec import Tolerance
from kernelloop.problems.task import Inputs


class Judge:
    def __init__(self, reference, *args, stateful=False, **tolerances):
        origin = type(reference)() if stateful else None
        self.oracle = Oracle(reference, torch.device("cpu"), Rules(tolerances, None, 2**32), origin)
        self.oracle.prepare_fp64()
        inputs = Inputs(args, {})
        self.targets = self.oracle.targets(inputs, 0, self.oracle.run_native(inputs, 0), "")
        self.truth = self.targets["output"].truth

    def is_within_bound(self, got):
        return not worst_error("", got, self.targets["output"]).wrong

    def passes(self, got):
        return self.is_within_bound(got) or self.oracle.explains({"output": got}, self.targets, thorough=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((48, 16), (3, 16, 8), [16, 16, 48]),
        ((3, 8, 16), (16, 48), [0, 32, 48]),
        ((8, 48), (48, 16), [16, 48, 48]),
        ((3, 8, 16), (3, 16, 8), None),
    ],
)
def test_our_grouped_product_is_torchs(left, right, ends):
    a, b, ends = torch.randn(left), torch.randn(right), ends and torch.tensor(ends, dtype=torch.int32)
    ours = FP64_FORMS["_grouped_mm"]({"self": a.double(), "mat2": b.double(), "offs": ends, "bias": None})
    torch.testing.assert_close(ours.float(), torch._grouped_mm(a, b, ends))


@torch.library.custom_op("truth_tests::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor, gain: torch.Tensor, most_bytes: int) -> torch.Tensor:
    assert x.element_size() <= most_bytes and gain.dtype == torch.float32
    return (x.float() @ w.float() * gain).to(x.dtype)


@torch.library.custom_op("truth_tests::add_into", mutates_args=("total",))
def add_into(total: torch.Tensor, x: torch.Tensor) -> None:
    if x.dtype == torch.float64:
        raise TypeError("no doubles")
    total += x


@pytest.mark.parametrize(("most_bytes", "name"), [(4, "fp32"), (2, "bf16")])
def test_an_operator_runs_in_the_widest_type_that_it_takes(most_bytes, name):
    def rest(y, shares):
        return (F.silu(y[:, :96]) * y[:, 96:]).cumsum(1) * shares

    def reference(x, w, gain, shares):
        return rest(product(x, w, gain, most_bytes), shares)

    x, w, gain = torch.randn(256, 64).bfloat16(), torch.randn(64, 192).bfloat16(), torch.rand(192)
    shares = torch.rand(256, 1).pow(4).bfloat16()
    judge, exact = Judge(reference, x, w, gain, shares), rest(x.double() @ w.double() * gain, shares)
    assert f"product in {name}" in judge.oracle.weaker_truth and judge.oracle.fp64_refusal is None
    assert judge.passes(exact.bfloat16()) and not judge.passes((exact * 1.06).bfloat16())


def test_what_a_narrow_operator_writes_reaches_the_truth():
    def reference(x):
        add_into(total := x * 3, x)
        return total

    judge = Judge(reference, x := torch.randn(100).bfloat16())
    assert "add_into in fp32" in judge.oracle.weaker_truth and judge.truth.equal(x.double() * 4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_scale_may_be_folded_into_an_operand_of_the_problems_type(half, fused):
    def reference(q, k):
        if fused:
            return F.scaled_dot_product_attention(q, k, k, scale=0.37)
        return ((q.float() @ k.float().mT * 0.37).softmax(-1) @ k.float()).to(half)

    def kernel(dtype):
        return (((q.float() * 0.37).to(dtype).float() @ k.float().mT).softmax(-1) @ k.float()).to(half)

    q, k = torch.randn(1, 1, 512, 112).to(half), torch.randn(1, 1, 300, 112).to(half)
    judge = Judge(reference, q, k)
    assert judge.passes(kernel(half)) and not judge.passes(kernel(torch.float8_e4m3fn))


def test_a_product_with_no_scale_keeps_its_exact_operands():
    a, b = torch.randn(2, 64, 64).bfloat16()
    judge = Judge(lambda a, b: a.float() @ b.float(), a, b)
    assert not judge.passes((a @ b).float())


class Massive(torch.nn.Module):
    """Channel 7 is a sum of large terms, which sometimes cancel."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        self.table = torch.nn.Parameter(torch.randn(512, 512, generator=generator).bfloat16())
        self.register_buffer("down", torch.randn(512, 2048, generator=generator).bfloat16() / 23)
        self.down[:, 7] *= 60

    def forward(self, x, tokens):
        return (self.table[tokens] if x is None else x).tanh() @ self.down

    def rounded_otherwise(self, x, tokens):
        hidden = (self.table[tokens] if x is None else x).detach().float().tanh()
        return ((hidden * 0.7).bfloat16().float() @ self.down.float() / 0.7).bfloat16()


@pytest.mark.parametrize("given", ["values", "tokens", "state"])
@pytest.mark.slow
def test_an_element_may_err_as_the_reference_does_there(given):
    model = Massive()
    args = (None, torch.arange(512)) if given == "tokens" else (torch.randn(512, 512).bfloat16(), None)
    judge, right = Judge(model, *args, stateful=given == "state"), model.rounded_otherwise(*args)
    assert not judge.is_within_bound(right) and judge.passes(right)
    assert model.table.equal(Massive().table)
    elsewhere, everywhere = right.clone(), right + 0.02
    elsewhere[3, 8] += 0.3
    assert not judge.passes(elsewhere) and not judge.passes(everywhere)


def test_a_users_own_tolerance_has_no_exceptions():
    model, x = Massive(), torch.randn(512, 512).bfloat16()
    assert not Judge(model, x, None, bf16=Tolerance(atol=0.03, rtol=0.02)).passes(model.rounded_otherwise(x, None))


@pytest.mark.parametrize(
    ("groups", "mask", "how"),
    [(6, None, {"is_causal": True}), (2, (2, 1, 9, 9), {"enable_gqa": True}), (1, (6, 9, 9), {"scale": 0.1})],
)
def test_the_truth_of_a_large_attention_is_made_a_few_heads_at_a_time(monkeypatch, groups, mask, how):
    def attention(*given):
        return F.scaled_dot_product_attention(*given, **how)

    def noting(query, *rest, **named):
        heads.append(query.shape[1])
        return whole(query, *rest, **named)

    heads, whole = [], F.scaled_dot_product_attention
    given = [torch.randn(2, count, 9, 8) for count in (6, groups, groups)] + ([torch.randn(mask)] if mask else [])
    monkeypatch.setattr(wide_attention, "MOST_SCORES", 4 * 2 * 9 * 9)
    monkeypatch.setattr(wide_attention, "_ATTENTION", noting)
    torch.testing.assert_close(Judge(attention, *given).truth, attention(*(each.double() for each in given)))
    assert heads == [4, 2] and F.scaled_dot_product_attention is whole


def test_a_bias_that_is_a_parameter_is_divided_among_the_heads_too(monkeypatch):
    qkv, bias = torch.randn(3, 2, 6, 9, 8), torch.nn.Parameter(torch.randn(6, 9, 9))
    monkeypatch.setattr(wide_attention, "MOST_SCORES", 4 * 2 * 9 * 9)
    with wide_attention.WideAttention().applied():
        got = F.scaled_dot_product_attention(*qkv, bias)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(*qkv, bias))


def left_padded(padding):
    return torch.ones(32, 32, dtype=torch.bool).tril() & (torch.arange(32) >= torch.tensor(padding).view(-1, 1, 1, 1))


@pytest.mark.parametrize("padding", [[0, 2], [9, 20]])
def test_rows_that_see_no_key_neither_widen_the_bound_nor_refuse_zeros(attention_as_cudnns, padding):
    def reference(x, mask):
        return x + F.scaled_dot_product_attention(x, x.flip(-1), x.roll(1, -1), mask)

    x, mask = torch.randn(2, 4, 32, 16).bfloat16(), left_padded(padding)
    judge, with_zeros = Judge(reference, x, mask), x + attention_as_cudnns(x, x.flip(-1), x.roll(1, -1), mask)
    assert judge.oracle.weaker_truth is None and judge.targets["output"].bound.atol < 0.08
    assert judge.passes(reference(x, mask)) and judge.passes(with_zeros) and not judge.is_within_bound(with_zeros)
    assert not judge.passes(reference(x, left_padded([0, padding[1] - 1])))


def test_where_the_reference_gives_those_rows_zeros_nothing_else_passes():
    x, mask = torch.randn(2, 4, 32, 16).bfloat16(), left_padded([0, 9])
    judge = Judge(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), x, mask)
    assert not judge.passes(F.scaled_dot_product_attention(x, x, x, mask | ~mask.any(-1, keepdim=True)))
