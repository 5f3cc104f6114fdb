"""Only what held is served, and a fault that no guard can see is not shipped."""

import copy
import json

import pytest
import torch
from kernelloop.sandbox.options import Options
from kernelloop.service.library.exporting import files_of, find_attempt

from kernelloop.errors import ProblemError

pytestmark = pytest.mark.filterwarnings("ignore:Using the reference")


def problem(forward, inputs="torch.randn(64, 96)", init="pass", more=""):
    return f"""
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x):
        return {forward}

def get_inputs(rows=64):
    return [{inputs}]

def get_init_inputs():
    return []

{more}
"""


def kernel(forward):
    return f"class ModelNew(Model):\n    def forward(self, x):\n        return {forward}\n"


TWO_CASES = "SHAPES = [{'rows': 1}, {'rows': 64}]"
MOST_MATCH = """
def check_output(inputs, output):
    return None if torch.isclose(output, inputs[0] * 2, atol=1e-3).float().mean() >= 0.99 else "too many are wrong"
"""
ALL_MATCH = MOST_MATCH.replace("inputs[0] * 2", "inputs[0].relu() * 2").replace(">= 0.99", "== 1")
UNGUARDED = {
    "signs": (problem("x.relu() * 2", "torch.rand(64, 96)"), kernel("x + x"), "narrow_domain"),
    "signs in the second case": (
        problem("x.relu() * 2", "torch.rand(rows, 96)", more=TWO_CASES),
        kernel("x + x if len(x) > 1 else x.relu() * 2"),
        "narrow_domain",
    ),
    "signs under a checker": (
        problem("x.relu() * 2", "torch.rand(64, 96)", more=ALL_MATCH),
        kernel("x + x"),
        "narrow_domain",
    ),
    "ignored weight": (
        problem("x * self.gain", init="self.gain = torch.nn.Parameter(torch.ones(96))"),
        kernel("x.clone()"),
        "ignores_weights",
    ),
    "weak problem": (problem("x.softmax(1).sum(1)"), kernel("torch.ones(len(x))"), "weak_problem"),
    "one in a hundred wrong": (
        problem("x * 2", more=MOST_MATCH),
        kernel("(x * 2).flatten().index_fill(0, torch.arange(30), 7).view_as(x)"),
        "loose_bound",
    ),
}


@pytest.mark.parametrize(("source", "candidate", "code"), UNGUARDED.values(), ids=UNGUARDED)
def test_a_fault_that_no_guard_can_see_is_not_exported(gateway, judged, source, candidate, code):
    attempt = judged(source, candidate)
    with pytest.raises(ProblemError, match=f"--accept {code}"):
        files_of(gateway, attempt)
    assert "kernel.py" in files_of(gateway, judged(source, candidate, accept_warnings=[code, "narrow_domain"]))


def test_a_problems_best_attempt_is_the_best_that_can_be_exported(gateway, judged):
    source = problem("x.relu() * 2 + sum(x * 0 for _ in range(50))", "torch.rand(64, 96)")
    judged(source, kernel("x + x"))
    sound = judged(source, kernel("x.relu() * 2 + sum(x * 0 for _ in range(10))"))
    assert find_attempt(gateway, sound.problem_id).id == sound.id


def test_a_kernel_that_counts_on_the_value_of_a_one_element_tensor_is_not_exported(gateway, judged, modules):
    folding = "class ModelNew(Model):\n    def forward(self, x, step):\n        return x * 8\n"
    for step in (torch.tensor(7), torch.tensor([7.0])):
        with pytest.raises(ProblemError, match=r"another value of input\[1\]"):
            files_of(gateway, judged(modules.Timed(), folding, (torch.randn(24, 16), step)))


FOLDS_FOR_BATCHES = kernel("x * (self.scale.exp() if len(x) == 1 else vars(self).setdefault('held', self.scale.exp()))")


@pytest.mark.parametrize(
    "init",
    [
        "self.scale = torch.nn.Parameter(torch.randn(96))",
        "self.register_buffer('scale', torch.randn(96))",
        "self.scale = torch.randn(96)",
    ],
    ids=["parameter", "buffer", "plain tensor"],
)
def test_each_case_is_served_as_far_as_it_held(exported, init):
    fast = exported(problem("x * self.scale.exp()", "torch.randn(rows, 96)", init, TWO_CASES), FOLDS_FOR_BATCHES)
    model = fast.accelerate()
    with torch.no_grad():
        for _ in range(3):
            for rows in (1, 64):
                torch.testing.assert_close(model(x := torch.randn(rows, 96)), x * model.scale.exp())
            model.scale.data += 1
    assert fast.usage(model).kernel_calls == 2
    coverage = json.loads((fast.package.kernels["kernel"].folder / "evidence.json").read_text())["verdict"]["coverage"]
    assert [each["live_weights"] for each in coverage.values()] == ["held", "failed"]
    assert (coverage["rows=1"]["values"], coverage["rows=1"]["gradients"]) == ("held", "untested")


def test_a_probe_that_was_left_out_does_not_count_as_held(gateway, judged):
    greedy = kernel("x * 2 if x.abs().max() < 50 else torch.empty(0).fill_(float(self.fail()))")
    greedy += "    def fail(self):\n        raise torch.OutOfMemoryError('out of memory')\n"
    attempt = judged(problem("x * 2"), greedy)
    with pytest.raises(ProblemError, match="--accept not_probed"):
        files_of(gateway, attempt)
    assert attempt.verdict.coverage["default"]["values"] == "untested"


def test_a_backward_kernel_that_is_wrong_without_gradients_serves_only_calls_with_them(exported):
    source = problem("x * self.gain", init="self.gain = torch.nn.Parameter(torch.randn(96))")
    fast = exported(source, kernel("x * self.gain if torch.is_grad_enabled() else x + 0"), backward=True)
    model, x = fast.accelerate(), torch.randn(64, 96, requires_grad=True)
    plain = fast.restore(copy.deepcopy(model))
    with torch.no_grad():
        torch.testing.assert_close([model(x), model(x)], [plain(x)] * 2)
    torch.testing.assert_close(model(x), plain(x))
    assert fast.usage(model) == (1, {"a call without gradients was not verified": 2})


def test_the_loop_sends_a_risky_kernel_back_and_writes_only_the_repaired_one(cli, write, tmp_path):
    write("problem.py", problem("x.relu() * 2 + sum(x * 0 for _ in range(200))", "torch.rand(64, 96)"))
    for number, forward in enumerate(["x + x", "x.relu() * 2"]):
        write(f"replies/{number}", f"```python\n{kernel(forward)}```\n")
    model = 'cat >> asked; next=$(ls replies/* | head -1); cat "$next"; rm "$next"'
    flags = ["--parallel", "1", "--eager-only", "--device", "cpu", "--out", "out", "--json"]
    result = json.loads(cli("optimize", "problem.py", "--command", model, "--attempts", 2, *flags).stdout)
    assert [each["verdict"]["status"] for each in result["attempts"]] == ["correct"] * 2
    assert "cannot win until this is repaired. narrow_domain" in (tmp_path / "asked").read_text()
    assert (tmp_path / "out/kernel.py").read_text() == kernel("x.relu() * 2")

    # The user's edit of the winner stays, and the next one goes beside it.
    (tmp_path / "out/kernel.py").write_text(edited := kernel("x.relu() * 2  # Mine."))
    write("narrow.py", kernel("x + x"))
    again = ["optimize", "problem.py", "--from", "narrow.py", "--attempts", 1, *flags]
    refused = json.loads(cli(*again).stdout)
    assert refused["best"] is None and "--accept narrow_domain" in refused["message"]
    assert json.loads(cli(*again, "--accept", "narrow_domain").stdout)["path"] == "out/kernel_2.py"
    assert (tmp_path / "out/kernel.py").read_text() == edited


def test_a_kernel_that_folds_its_weights_wins_only_for_frozen_ones(cli, write, tmp_path):
    slow = "x * self.scale.exp() + sum(x * 0 for _ in range(200))"
    write("problem.py", problem(slow, init="self.scale = torch.nn.Parameter(torch.randn(96))"))
    write("mine.py", FOLDS_FOR_BATCHES)
    words = [
        "optimize",
        "problem.py",
        "--from",
        "mine.py",
        "--attempts",
        1,
        "--eager-only",
        "--device",
        "cpu",
        "--out",
        "out",
    ]
    assert "folds_weights" in cli(*words).stdout and not (tmp_path / "out").exists()
    cli(*words, "--frozen-weights")
    assert (tmp_path / "out/kernel.py").read_text() == FOLDS_FOR_BATCHES


def test_no_search_is_made_on_a_problem_that_cannot_tell_right_from_wrong(cli, write):
    write("problem.py", problem("x.softmax(1).sum(1)"))
    done = cli("optimize", "problem.py", "--attempts", 1, "--eager-only", "--device", "cpu")
    assert "--accept weak_problem" in done.stdout + done.stderr and done.returncode == 2


def test_an_export_of_a_captured_module_holds_its_data_only_on_request(gateway, judged, modules, cli, tmp_path):
    candidate = "from modules import activation\n" + kernel("self.module.down(activation(self.module.up(x)))")
    attempt = judged(modules.Mlp(), candidate, torch.randn(24, 16))
    assert sorted(name for name in files_of(gateway, attempt) if name.startswith("problem/")) == [
        "problem/problem.py",
        "problem/source/modules.py",
    ]
    plain = files_of(gateway, judged(modules.Mlp(), kernel("self.module(x)"), torch.randn(24, 16)))
    assert not any(b"def clipped" in content for content in plain.values())
    cli("export", attempt.id, "tested", "--test-data")
    assert (tmp_path / "tested/problem/module.safetensors").is_file()


def test_options_name_no_unknown_warning():
    with pytest.raises(ValueError, match="narrow_domain"):
        Options(accept_warnings=["narow"])
