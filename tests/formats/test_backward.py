import pytest

PROBLEM = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(24))

        def forward(self, x, index):
            x += 1
            return (x * self.weight)[index], index + 1

    def get_inputs(): return [torch.randn(16, 24), torch.randint(16, (5,))]
    def get_init_inputs(): return []
"""
CANDIDATE = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, upstream):
            x, w = ctx.saved_tensors
            return upstream * w, (upstream * x).sum(0)

    class ModelNew(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.renamed = torch.nn.Parameter(torch.randn(24))

        def forward(self, x, index):
            return Scale.apply(x + 1, self.renamed)[index], index + 1
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_are_checked_and_timed(write, judge, device):
    verdict = judge(write("problem.py", PROBLEM), CANDIDATE, backward=True, stop_after=None, device=device)
    assert verdict.status == "correct", verdict.feedback
    assert verdict.speedup is not None


@pytest.mark.parametrize(
    ("right", "wrong", "status", "message"),
    [
        ("return upstream * w,", "return (upstream != 0) * w,", "incorrect", "gradient of input[0]"),
        ("[index], index", "[index].detach(), index", "runtime_error", "autograd.Function"),
        ("torch.nn.Parameter(torch.randn(24))", "torch.randn(24)", "invalid", "`weight`"),
    ],
)
def test_a_right_forward_is_not_enough(write, judge, right, wrong, status, message):
    verdict = judge(write("problem.py", PROBLEM), CANDIDATE.replace(right, wrong), backward=True)
    assert verdict.status == status, verdict.feedback
    assert message in verdict.feedback
