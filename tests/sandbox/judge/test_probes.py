"""What the declared inputs cannot show."""

import pytest

LAYERS = "self.linear = nn.Linear(50, 50); self.norm = nn.LayerNorm(50)"
FORWARD = "return self.norm(self.linear(x))"
PLAIN_NORM = "F.layer_norm(self.linear(x), [50])"
PARTS = "self.w = nn.Linear(50, 50); self.gain = nn.Parameter(torch.ones(50)); self.register_buffer('shift', torch.zeros(50))"
WEIGHTS = {
    "the same layers": (LAYERS, FORWARD, set()),
    "other names and kinds": (PARTS, "return F.layer_norm(self.w(x), [50], self.gain, self.shift)", set()),
    "a view": (
        LAYERS,
        "w = vars(self).setdefault('w', self.linear.weight.T); return self.norm(x @ w + self.linear.bias)",
        set(),
    ),
    "no gain": (LAYERS, f"return {PLAIN_NORM} + self.norm.bias", {"ignores_weights"}),
    "no norm at all": ("self.linear = nn.Linear(50, 50)", f"return {PLAIN_NORM}", {"ignores_weights"}),
    "packed on first use": (
        LAYERS,
        "w = vars(self).setdefault('w', self.linear.weight.T.contiguous()); return self.norm(x @ w + self.linear.bias)",
        {"folds_weights"},
    ),
    "constants packed by the constructor": (
        f"{LAYERS}; self.register_buffer('both', torch.stack([self.norm.weight, self.norm.bias]).detach())",
        f"return {PLAIN_NORM} * self.both[0] + self.both[1]",
        {"folds_weights"},
    ),
    "both": (
        LAYERS,
        "w = vars(self).setdefault('w', self.linear.weight.T.contiguous()); return F.layer_norm(x @ w + self.linear.bias, [50])",
        {"folds_weights", "ignores_weights"},
    ),
}


def codes(verdict):
    assert verdict.status == "correct", verdict.feedback
    return {warning.code for warning in verdict.warnings} - {"no_custom_kernel", "no_profile"}


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_that_are_ignored_or_folded(judge, device, name, precision):
    own_init, kernel, expected = WEIGHTS[name]
    assert codes(judge(FORWARD, kernel, init=LAYERS, own_init=own_init, device=device, precision=precision)) == expected


def test_a_cache_in_a_buffer_is_state_and_no_weight(judge):
    """A call writes the same place each time, and the kernel's values there differ in their last bits."""
    init, read = "self.register_buffer('cache', torch.randn(4, 50))", "return x + self.cache.sum(0)"
    reference, kernel = (f"self.cache[2] = {mean}; {read}" for mean in ("x.mean(0)", "(x / 7).mean(0) * 7"))
    assert "folds_weights" not in codes(judge(reference, kernel, init=init))


def test_running_statistics_are_weights_too(judge):
    kernel = "return x / (1 + 1e-5) ** 0.5 * self.norm.weight + self.norm.bias"
    assert codes(judge("return self.norm(x)", kernel, init="self.norm = nn.BatchNorm1d(50).eval()")) == {
        "ignores_weights"
    }


@pytest.mark.parametrize(
    ("reference", "kernel", "inputs"),
    [
        (
            "return x.topk(32, dim=0).values",
            "return x.unflatten(0, (-1, 64)).topk(12, dim=1).values.flatten(0, 1).topk(32, dim=0).values",
            "torch.randn(4096, 8).bfloat16()",
        ),
        (
            "return x.bincount(minlength=64)",
            "return x.bincount(minlength=64).clamp(max=255)",
            "torch.randint(64, (4096,))",
        ),
    ],
)
def test_a_kernel_that_counts_on_the_order_or_spread_of_values(judge, device, reference, kernel, inputs):
    assert codes(judge(reference, kernel, inputs, device=device)) == {"narrow_domain"}
    assert codes(judge(reference, reference, inputs, device=device)) == set()


PREFIX = "(torch.arange(48) < torch.randint(8, 44, (6, 1)))"
BY_COUNT = "return (x * (torch.arange(48, device=x.device) < {}.sum(-1, keepdim=True))).sum(-1)"
BY_ENDS = "return (x * (m.cummax(-1).values & m.flip(-1).cummax(-1).values.flip(-1))).sum(-1)"
SUMS = "y = x.new_{}(4, 8)\nfor at, rows in enumerate({}):\n    if len(rows): y[at] = rows.sum(0)\nreturn y"
GROUPS = {
    "labels": ("[x[m == at] for at in range(4)]", "torch.randint(4, (96,))"),
    "sorted labels": ("x.split(m.bincount(minlength=4).tolist())", "torch.randint(4, (96,)).sort().values"),
    "pairs of labels": ("[x[(m == at).any(1)] for at in range(4)]", "torch.rand(96, 4).topk(2).indices"),
    "ends": ("x.tensor_split(m[:-1].tolist())", "torch.tensor([16, 48, 64, 96], dtype=torch.int32)"),
    "offsets": ("x.tensor_split(m[1:-1].tolist())", "torch.tensor([0, 16, 48, 64, 96])"),
    "sizes": ("x.split(m.tolist())", "torch.tensor([16, 32, 16, 32])"),
    "scores": ("[x[m.argmax(1) == at] for at in range(4)]", "torch.randn(96, 4)"),
}
BATCHES = {
    name: (SUMS.format("zeros", rows), SUMS.format("empty", rows), f"torch.randn(96, 8), {groups}")
    for name, (rows, groups) in GROUPS.items()
} | {
    "a mask taken for a length": (
        "return (x * m).sum(-1)",
        BY_COUNT.format("m"),
        f"torch.randn(6, 48), {PREFIX}.long()",
    ),
    "a mask taken for one run": ("return (x * m).sum(-1)", BY_ENDS, f"torch.randn(6, 48), {PREFIX}"),
    "an additive mask": (
        "return (x * m.exp()).sum(-1)",
        BY_COUNT.format("(m == 0)"),
        f"torch.randn(6, 2, 5, 48), {PREFIX}.float().log()[:, None, None]",
    ),
    "a median near the mean": (
        "return x.median(1).values + m",
        "return x.clamp(*(x.mean(1, True) + s * x.std(1, keepdim=True) for s in (-0.15, 0.15))).median(1).values + m",
        "torch.randn(8, 4095), 0",
    ),
    "no outliers": (
        "return x + m",
        "return x.clamp(x.mean() - 30 * x.std(), x.mean() + 30 * x.std()) + m",
        "torch.randn(256, 256), 0",
    ),
}


@pytest.mark.parametrize("name", BATCHES)
def test_empty_groups_other_padding_and_other_spreads(judge, device, name):
    reference, kernel, inputs = BATCHES[name]
    assert codes(judge(reference, kernel, inputs, arguments="x, m", device=device)) == {"narrow_domain"}
    assert codes(judge(reference, reference, inputs, arguments="x, m", device=device)) == set()


@pytest.mark.parametrize(
    ("reference", "kernel", "inputs"),
    [
        ("return (x * m).sum(-1)", "return x.tril().sum(-1)", "torch.randn(9, 9), torch.ones(9, 9).tril().bool(), 0"),
        (
            "return (x * m).sum(-1)",
            "return (x * (torch.arange(48) < n[:, None])).sum(-1)",
            f"torch.randn(6, 48), (m := {PREFIX}), m.sum(1)",
        ),
        (
            "return torch.stack([rows.sum(0) for rows in x.split(m.tolist())])",
            "return torch.stack([rows[:n].sum(0) for rows in x.split(m.tolist())])",
            "torch.randn(96, 8), torch.tensor([32, 32, 32]), 32",
        ),
    ],
    ids=["a fixed causal mask", "lengths beside a mask", "a largest size"],
)
def test_what_the_inputs_promise_is_kept(judge, reference, kernel, inputs):
    assert codes(judge(reference, kernel, inputs, arguments="x, m, n")) == set()


def test_whether_a_problem_is_weak_does_not_hang_on_the_seed(judge):
    # The answer is the same for nine inputs in ten. A comment makes each problem a new one, with a new audit.
    reference = "return x[0, 0] > 1.28"
    assert len({frozenset(codes(judge(reference, reference, extra=f"# {number}"))) for number in range(6)}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("return x.mul_(2)", set()),
        ("with torch.cuda.stream(torch.cuda.default_stream()): return x.mul_(2)", {"default_stream"}),
        (
            "with torch.cuda.stream(torch.cuda.default_stream()): x.mul_(2)\ntorch.cuda.synchronize(); return x",
            {"default_stream"},
        ),
    ],
)
def test_work_on_the_default_stream(judge, kernel, expected):
    assert codes(judge("return x.mul_(2)", kernel, device="cuda")) == expected


def test_a_probe_that_runs_out_of_memory_is_warned_of(judge):
    kernel = """
        if x.abs().max() > 50:
            raise torch.OutOfMemoryError("out of memory")
        return x * 2"""
    assert codes(judge("return x * 2", kernel)) == {"not_probed", "low_memory"}


@pytest.mark.parametrize(
    ("scores", "expected"),
    [("(q * 0.7).float() @ (k * (3 / 7)).float().mT", set()), ("(q @ k.mT * 0.3).clamp(max=20)", {"narrow_domain"})],
)
def test_a_softmax_that_tips_in_the_only_row_is_no_narrow_domain(judge, scores, expected):
    attend = "return (({}).softmax(-1).to(k.dtype) @ k).reshape(1, 1, -1) @ self.w.weight".format
    inputs = "torch.randn(8, 1, 16).bfloat16(), torch.randn(8, 40, 16).bfloat16()"
    # With this seed, two scores of one head nearly tie at 100 times the scale.
    how = {"init": "self.w = nn.Linear(128, 128, False).bfloat16()", "arguments": "q, k", "seed": 91}
    assert codes(judge(attend("q @ k.mT * 0.3"), attend(scores), inputs, **how)) == expected
