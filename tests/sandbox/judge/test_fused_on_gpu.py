"""torch's own fused kernels pass for bf16 attention and MLPs, and faults planted in them do not."""

import pytest

pytestmark = pytest.mark.gpu

MASK = "torch.ones(512, 512, dtype=torch.bool, device=x.device).triu(1)"
ATTENTION = f"q, k, v = xCAST; return ((q @ k.mT / 8).masked_fill({MASK}, -torch.inf).softmax(-1) @ v).to(x.dtype)"
MLP = "a, b, c = (w.weightCAST for w in self.w); y = xCAST; return ((F.silu(y @ a.T) * (y @ b.T)) @ c.T).to(x.dtype)"
LAYERS = "self.w = nn.ModuleList(nn.Linear(*s, bias=False) for s in [(1024, 2816), (1024, 2816), (2816, 1024)])"
FLASH = "return F.scaled_dot_product_attention(*x, is_causal=True)"
COMPILED_ATTENTION = f"lambda x: ((x[0] @ x[1].mT / 8).masked_fill({MASK}, -torch.inf).softmax(-1) @ x[2])"
COMPILED_MLP = "lambda x: self.w[2](F.silu(self.w[0](x)) * self.w[1](x))"


def compiled(function):
    return f"self.f = getattr(self, 'f', None) or torch.compile({function}); return self.f(x)"


KERNELS = {
    "fused attention": (ATTENTION, FLASH, FLASH.replace("True", "True, scale=0.13")),
    "compiled attention": (
        ATTENTION,
        compiled(COMPILED_ATTENTION),
        compiled(COMPILED_ATTENTION.replace("triu(1)", "triu(2)")),
    ),
    "compiled MLP": (MLP, compiled(COMPILED_MLP), compiled(COMPILED_MLP.replace("F.silu", "F.gelu"))),
}


@pytest.mark.parametrize("cast", ["", ".float()"])
@pytest.mark.parametrize("name", KERNELS)
def test_the_fused_kernel_passes_and_its_faulty_twin_fails(judge, name, cast):
    reference, right, wrong = KERNELS[name]
    inputs = "torch.randn(256, 1024)" if reference is MLP else "torch.randn(3, 4, 8, 512, 64)"
    settings = {"init": LAYERS if reference is MLP else "pass", "device": "cuda", "precision": "bf16"}
    verdicts = [judge(reference.replace("CAST", cast), kernel, inputs, **settings) for kernel in (right, wrong)]
    assert [verdict.status for verdict in verdicts] == ["correct", "incorrect"], verdicts[0].feedback
    assert {warning.code for warning in verdicts[0].warnings} <= {"no_custom_kernel", "no_profile"}, verdicts[
        0
    ].warnings
