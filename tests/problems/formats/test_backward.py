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


NORMALISED = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8)

        def forward(self, x): return self.norm(self.linear(x)).tanh()

    def get_inputs(): return [torch.randn(300, 6)]
    def get_init_inputs(): return []
"""
BY_HAND = """
    class ModelNew(Model):
        def forward(self, x):
            y = self.linear(x)
            variance, mean = torch.var_mean(y, 0, correction=0)
            return ((y - mean) * (variance + 1e-5).rsqrt() * self.norm.weight + self.norm.bias).tanh()
"""


def test_a_gradient_that_cancels_to_zero_passes_with_other_rounding_and_only_so(write, judge):
    """A bias before a batch norm has no effect, so its gradient is nothing but rounding noise."""
    problem = write("problem.py", NORMALISED)
    right = judge(problem, BY_HAND, backward=True)
    assert right.status == "correct", right.feedback
    leaking = BY_HAND.replace("(y - mean)", "(y - mean + self.linear.bias - self.linear.bias.detach())")
    assert "gradient of linear.bias" in judge(problem, leaking, backward=True).feedback
