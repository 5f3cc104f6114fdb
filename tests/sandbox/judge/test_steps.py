"""Casts, roundings, comparisons and rankings: for each reference, a kernel that is right and one that is not."""

import pytest

E4, E5 = "torch.float8_e4m3fn", "torch.float8_e5m2"
HALF_ROWS = "torch.randn(64, 512).bfloat16()"
ROUTER = "self.gate = nn.Linear(64, 16).bfloat16(); self.experts = nn.Parameter(torch.randn(16, 64, 32).bfloat16() / 8)"
MIX = "(torch.einsum('td,tkdo->tko', x.float(), self.experts.float()[i]) * w[..., None]).sum(1).bfloat16()"
FP4 = """
    v = x.float() * SCALE
    code = (v.abs()[..., None] > v.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])).sum(-1) + 8 * (v < 0)
    return (code[:, ::2] | code[:, 1::2] << 4).to(torch.uint8).view(torch.float4_e2m1fn_x2)"""
PEAK = "x.float().abs().amax(1, True)"

PAIRS = {
    "int8 from bf16 arithmetic": (
        "return (x / (x.abs().amax(1, True) / 127)).round().clamp(-127, 127).to(torch.int8)",
        f"return (x.float() * (127 / {PEAK})).round().to(torch.int8)",
        f"return (x.float() * (127 / {PEAK})).to(torch.int8)",
        HALF_ROWS,
    ),
    "quantise and restore": (
        f"s = {PEAK} / 127; return (x.float() / s).round() * s",
        f"return (x.float() * (127 / {PEAK})).round() * ({PEAK} / 127)",
        f"return (x.float() * (127 / {PEAK})).trunc() * ({PEAK} / 127)",
        HALF_ROWS,
    ),
    "an exact operand rounds to even": (
        "return (x.float() * 16).round().int()",
        "return (x * 16).round().int()",
        "return (x.float() * 16 + 0.5).floor().int()",
        HALF_ROWS,
    ),
    "fp8 after fp32 arithmetic": (
        f"return (x.tanh() * 100).to({E5})",
        f"return ((2 * (2 * x.double()).sigmoid() - 1) * 100).to({E5})",
        f"return (x.tanh() * 101).to({E5})",
        "torch.randn(300, 512)",
    ),
    "fp8 written into a cache": (
        "x[1][:, :512] = x[0] * 3.3",
        f"x[1][:, :512].copy_((x[0].float() * 3.3).to({E4}))",
        f"x[1][:, :512].copy_((x[0].float() * 3.5).to({E4}))",
        f"[{HALF_ROWS}, torch.zeros(64, 600).to({E4})]",
    ),
    "packed fp4": (
        FP4.replace("SCALE", f"(6 / {PEAK})"),
        FP4.replace("SCALE", f"6 / {PEAK}"),
        FP4.replace("SCALE", f"5.9 / {PEAK}"),
        HALF_ROWS,
    ),
    "an exponent read from the bits": (
        "return ((x * 1.1).view(torch.int32) >> 23).to(torch.uint8).view(torch.float8_e8m0fnu)",
        "return ((x / (1 / 1.1)).view(torch.int32) >> 23).to(torch.uint8).view(torch.float8_e8m0fnu)",
        "return ((x * 1.15).view(torch.int32) >> 23).to(torch.uint8).view(torch.float8_e8m0fnu)",
        "(torch.randint(1, 40, (9000,)) / 1.1)",
    ),
    "many inner casts before a product": (
        f"f = 448 / {PEAK}; return (x.float() * f).to({E4}).float() @ self.w / f",
        f"return (x.float() / ({PEAK} / 448)).to({E4}).float() @ self.w * ({PEAK} / 448)",
        f"f = 448 / {PEAK}; return (x.float() * f) @ self.w / f",
        "torch.randn(48, 4096).bfloat16()",
        {"init": "self.w = nn.Parameter(torch.randn(4096, 96) / 64)"},
    ),
    "inner casts after bf16 arithmetic": (
        f"return ((F.silu(x) * 1.7).to({E4}).bfloat16() @ self.w)",
        f"return ((F.silu(x.float()) * 1.7).to({E4}).bfloat16() @ self.w)",
        f"return ((F.silu(x.float()) * 1.7).to({E5}).bfloat16() @ self.w)",
        HALF_ROWS,
        {"init": "self.w = nn.Parameter(torch.randn(512, 96).bfloat16() / 22)"},
    ),
    "a bf16 router": (
        f"w, i = self.gate(x).float().softmax(1).topk(2); return {MIX}",
        f"w, i = F.linear(x.float(), self.gate.weight.float(), self.gate.bias.float()).softmax(1).topk(2); return {MIX}",
        f"w, i = self.gate(x).float().softmax(1).topk(3); w, i = w[:, :2], i[:, ::2]; return {MIX}",
        "torch.randn(512, 64).bfloat16()",
        {"init": ROUTER},
    ),
    "the start of a sort with many ties": (
        "return x.argsort(dim=1, descending=True)[:, :40].int()",
        "return x.argsort(dim=1, stable=True).flip(1)[:, :40].int()",
        "return x.argsort(dim=1, stable=True).flip(1)[:, 9:49].int()",
        "torch.randint(12, (30, 400))",
    ),
    "an unordered top-k": (
        "return x.topk(9, sorted=False).indices",
        "return x.topk(9).indices.flip(1)",
        "return x.topk(10).indices[:, 1:]",
        "torch.randn(30, 400)",
    ),
    "unordered top values": (
        "return x.topk(9, sorted=False).values",
        "return x.topk(9).values.flip(1)",
        "return x.topk(10).values[:, 1:]",
        "torch.randn(30, 400)",
    ),
    "what tied scores carry": (
        "return x[1].gather(1, x[0].topk(8).indices)",
        "return x[1].gather(1, x[0].argsort(dim=1, stable=True).flip(1)[:, :8])",
        "return x[1].gather(1, (x[0].topk(8).values[..., None] == x[0][:, None]).int().argmax(2))",
        "[torch.rand(64, 256).bfloat16(), torch.randn(64, 256)]",
    ),
    "a stable sort leaves nothing open": (
        "return x.sort(stable=True).indices",
        "return (x * 1000 + torch.arange(400, device=x.device)).argsort()",
        "return (x * 1000 - torch.arange(400, device=x.device)).argsort()",
        "torch.randint(12, (30, 400))",
    ),
    "argmax takes the first of equal inputs": (
        "return x.argmax(1)",
        "return (x == x.amax(1, True)).int().argmax(1)",
        "return 255 - x.flip(1).argmax(1)",
        "torch.rand(200, 256).bfloat16()",
    ),
    "argmax of bf16 products": (
        "return (x[:, :64] @ x[:64, 64:]).argmax(1)",
        "return (x[:, :64].float() @ x[:64, 64:].float()).argmax(1)",
        "return (x[:, :63].float() @ x[:63, 64:].float()).argmax(1)",
        "torch.randn(900, 512).bfloat16()",
    ),
    "a threshold that is one of the values": (
        "y = x * 1.1; return y * (y >= y.topk(5).values[:, -1:])",
        "return x * 1.1 * (x >= x.topk(5).values[:, -1:])",
        "return x * 1.1 * (x > x.topk(5).values[:, -1:])",
        "torch.randn(90, 300)",
    ),
    "state that counts tied choices": (
        "i = x.topk(4).indices; self.load.index_add_(0, i.flatten(), torch.ones(i.numel()).to(self.load)); return i, self.load + 0",
        "i = x.argsort(dim=1, stable=True).flip(1)[:, :4]; self.load += i.flatten().bincount(minlength=256); return i, self.load + 0",
        "i = x.argsort(dim=1, stable=True).flip(1)[:, :4]; return i, self.load + i.flatten().bincount(minlength=256)",
        "torch.rand(64, 256).bfloat16()",
        {"init": "self.register_buffer('load', torch.zeros(256))"},
    ),
    "state that holds rounded values": (
        f"s = {PEAK} / 127; y = self.last * 0.5 + 1; self.last = (x.float() / s).round() * s + y; return y",
        f"y = self.last * 0.5 + 1; self.last = (x.float() * (127 / {PEAK})).round() * ({PEAK} / 127) + y; return y",
        f"y = self.last * 0.5 + 1; self.last = (x.float() * (127 / {PEAK})).floor() * ({PEAK} / 127) + y; return y",
        HALF_ROWS,
        {"init": "self.register_buffer('last', torch.zeros(64, 512))"},
    ),
    "attention that casts up": (
        "q, k, v = x.float(); return F.scaled_dot_product_attention(q * 2.9, k, v).to(x.dtype)",
        "q, k, v = x; s = (q * 2.9).float() @ k.float().mT / 8; return s.softmax(-1).to(x.dtype) @ v",
        f"q, k, v = x; s = (q * 2.9).float() @ k.float().mT / 8; return (s.softmax(-1).to({E4}).float() @ v.to({E4}).float()).to(x.dtype)",
        "torch.randn(3, 2, 4, 128, 64).half()",
    ),
    "fp16 does not admit bf16 operands": (
        "y = x.float().tanh(); return y @ y.T",
        "y = x.tanh().float(); return y @ y.T",
        "y = x.float().tanh().bfloat16().float(); return y @ y.T",
        "torch.randn(200, 512).half()",
    ),
}


def verdict_of(judge, name, which, **options):
    reference, right, wrong, inputs, *settings = PAIRS[name]
    return judge(reference, right if which == "right" else wrong, inputs, **dict(*settings), **options)


@pytest.mark.parametrize("name", PAIRS)
def test_a_step_may_go_either_way_at_its_edge(judge, device, name):
    verdict = verdict_of(judge, name, "right", device=device)
    assert verdict.status == "correct", verdict.feedback
    assert [
        warning.message for warning in verdict.warnings if warning.code not in ("no_custom_kernel", "no_profile")
    ] == []


@pytest.mark.parametrize("name", PAIRS)
def test_and_only_there(judge, device, name):
    verdict = verdict_of(judge, name, "wrong", device=device)
    assert (verdict.status, verdict.code) == ("incorrect", "mismatch"), verdict.feedback


@pytest.mark.parametrize("name", ["state that counts tied choices", "state that holds rounded values"])
def test_choices_in_a_models_state_are_followed_through_the_timed_calls(judge, name):
    verdict = verdict_of(judge, name, "right", stop_after=None)
    assert verdict.status == "correct", verdict.feedback


def test_without_fp64_a_few_fp8_codes_may_be_one_step_off(judge):
    reference = f"assert x.dtype != torch.float64; return (F.silu(x) * 1.7).to({E4})"
    kernels = [f"return (F.silu(x.float()) * {scale}).to({E4})" for scale in (1.7, 1.8)]
    assert [judge(reference, kernel, HALF_ROWS).status for kernel in kernels] == ["correct", "incorrect"]


@pytest.mark.gpu
def test_a_product_of_fp8_operands_has_an_fp64_run(judge):
    inputs = (
        f"[torch.randn(256, 2048).to({E4}), torch.randn(128, 2048).to({E4}), torch.rand(256, 1), torch.rand(1, 128)]"
    )
    reference = "return torch._scaled_mm(x[0], x[1].T, x[2], x[3], out_dtype=torch.bfloat16)"
    kernel = "return (x[0].float() @ x[1].float().T * x[2] * x[3] * GAIN).bfloat16()"
    right, wrong = (judge(reference, kernel.replace("GAIN", gain), inputs, device="cuda") for gain in ("1", "1.06"))
    assert (right.status, wrong.status) == ("correct", "incorrect") and "no_fp64" not in str(right.warnings)
