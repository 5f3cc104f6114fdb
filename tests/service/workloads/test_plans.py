"""Studies that race whole plans, and profiles of workloads that once misled."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from kernelloop.optimizer.bench.bench import WorkloadBench
from kernelloop.optimizer.bench.process import WorkloadFailed
from kernelloop.optimizer.contest import Contest
from kernelloop.optimizer.heats import Heats
from kernelloop.optimizer.plans import Plan
from kernelloop.service.workloads.backend import GatewayBackend
from service_harness import eventually

import kernelloop
from kernelloop.errors import Cancelled, Refused

pytestmark = pytest.mark.slow

# No noise hides the gain of a model that waits only when it is not compiled.
WORKLOAD = """
import time
import torch
import torch._inductor.config

# Each process would spend longer on these than on its one kernel.
torch._inductor.config.cpp.vec_isa_ok = True
torch._inductor.config.cpp_cache_precompile_headers = False

@torch.compiler.assume_constant_result
def while_compiling():
    {while_compiling}
    return True

class Slow(torch.nn.Module):
    def forward(self, x):
        if not (torch.compiler.is_compiling() and while_compiling()):
            time.sleep(0.008)
        return x * 2

class Whole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slow = Slow()

    def forward(self, x, shift=None):
        return self.slow(x) + torch.rand_like(x) + (0 if shift is None else shift)

def get_model():
    return Whole()

def run(model):
    return [model(torch.randn(9, 8)) for _ in range(3)]

def cover(model):
    model(torch.randn(5, 8), shift=torch.ones(8))
"""
# For a test of the contest alone. Inductor has no C++ to build for it.
ONLY_A_PRODUCT = (
    WORKLOAD.format(while_compiling="pass")
    .replace("x * 2", "x @ x.T")
    .replace(" + torch.rand_like(x) + (0 if shift is None else shift)", "")
)
QUICK = "class ModelNew(Model):\n    def forward(self, x):\n        return x + x\n"
USE = """
import sys; sys.modules["kernelloop"] = None
import torch, fast, workload
from torch._dynamo.utils import counters

model, plain = fast.accelerate(workload.get_model()), workload.get_model()
fast.build()
built = dict(counters["stats"])
with torch.no_grad():
    for call in (workload.run, lambda model: model(torch.ones(5, 8), shift=torch.ones(8))):
        torch.testing.assert_close(*((torch.manual_seed(0) and call(each), torch.rand(1)) for each in (model, plain)))
assert dict(counters["stats"]) == built and not fast.usage(model).reference_calls, fast.usage(model)
assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"], counters
"""


def result_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_torch_compile_is_shipped_where_it_wins_and_starts_from_what_the_study_compiled(cli, write, tmp_path):
    write("workload.py", WORKLOAD.format(while_compiling="pass"))
    flags = ["--no-memory", "--device", "cpu", "--out", "fast", "--json"]  # Other tests leave a kernel for `x * 2`.
    # This search ends only once a plan has been raced beside it.
    flags += ["--only", "Slow", "--attempts", 1, "--command", "until [ -e fast ]; do sleep 0.2; done; echo No idea."]
    result, printed = result_of(cli("optimize", "workload.py", *flags))
    plans = {plan["name"]: plan for plan in result["plans"]}
    assert {"eager", "torch.compile default", "torch.compile max-autotune"} <= plans.keys()
    assert all(plan["seconds"] and plan["reason"] for plan in plans.values()), plans
    assert result["plan"].startswith("torch.compile") and plans[result["plan"]]["seconds"] < plans["eager"]["seconds"]
    assert [*result["sources"]] == ["Inductor"] and result["end_to_end"]["compile"] and result["error_bound"] < 1e-4
    assert printed.index("Plans: torch.compile default") < printed.index("the best so far") < printed.index("One run")
    assert "shift is a 1-dimensional Tensor of float32" in (tmp_path / "fast/README.md").read_text()
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=env, check=True)


@pytest.mark.gpu
def test_a_compiled_plan_on_a_gpu_is_confirmed_in_a_new_process(write, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelloop.optimizer.study.compiled_plans", lambda *_, **__: [Plan(compile_mode="default")])
    monkeypatch.setattr("kernelloop.optimizer.study.quick_plans", lambda *_: [])
    source = WORKLOAD.format(while_compiling="pass").replace("randn(9, 8)", "randn(4096, 1024, device='cuda')")
    path = write("workload.py", source.replace("def cover(", "def unused("))
    progress = kernelloop.optimize(path, tmp_path / "fast", device="cuda", memory=False).progress
    assert progress.plan == "torch.compile default", [each.reason for each in progress.plans]


def test_the_package_is_written_early_and_the_study_keeps_to_its_seconds(command, write, tmp_path):
    write("workload.py", WORKLOAD.format(while_compiling="time.sleep(3600)"))
    flags = ["--only", "Slow", "--from", write("quick.py", QUICK), "--seconds", 60, "--out", "fast", "--json"]
    process, start = command("optimize", "workload.py", "--device", "cpu", *flags), time.monotonic()
    while process.poll() is None and not (tmp_path / "fast").exists():
        time.sleep(0.2)
    assert process.poll() is None, process.communicate()
    result = json.loads(process.communicate()[0])
    assert process.returncode == 0
    assert (result["ending"], result["plan"], result["kept"]) == ("seconds", "kernels", ["Slow"])
    late = [plan for plan in result["plans"] if "torch.compile" in plan["name"]]
    assert late and all((plan["seconds"], plan["reason"]) == (None, "The time was used up first.") for plan in late)
    assert time.monotonic() - start < 75 and (tmp_path / "fast/manifest.json").exists()


def test_a_search_that_is_cut_short_is_not_told_as_no_gain(samples, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelloop.optimizer.budget._SHARE_FOR_SEARCHES", 1e-6)
    how = {"device": "cpu", "only": ["Linear"], "eager_only": True, "memory": False, "seconds": 900}
    outcome = kernelloop.optimize(samples / "tiny_chat.py", tmp_path / "fast", **how).progress.outcome
    assert outcome.ending == "seconds" and "No gain" not in outcome.message


def test_a_plan_that_is_wrong_only_on_the_calls_of_cover_is_not_shipped(write, tmp_path):
    wrong = QUICK.replace(
        "x + x", "x + x + (len(x) == 5 and 'accelerated' in __import__('sys').modules and self.late())"
    )
    wrong += (
        "\n    def late(self):\n        self.calls = getattr(self, 'calls', 0) + 1\n        return self.calls > 1\n"
    )
    path = write("workload.py", WORKLOAD.format(while_compiling="pass"))
    how = {"device": "cpu", "only": ["Slow"], "eager_only": True, "attempts": 1}
    study = kernelloop.optimize(path, tmp_path / "fast", start_from=wrong, **how)
    assert "on other calls than those of run(model)" in study.progress.decisions[0].reason
    assert (study.progress.plan, (tmp_path / "fast").exists()) == ("eager", False)


def test_a_plan_that_runs_out_of_memory_is_tried_once_more(write, tmp_path, monkeypatch):
    def crowded(bench, package, plan, *args, **how):
        starts[plan.name] += 1
        raise WorkloadFailed("torch.OutOfMemoryError: CUDA out of memory." if "default" in plan.name else "A fault.")

    starts = Counter()
    monkeypatch.setattr(WorkloadBench, "accelerated", crowded)
    path = write("workload.py", WORKLOAD.format(while_compiling="pass"))
    study = kernelloop.optimize(path, tmp_path / "fast", device="cpu", memory=False)
    assert (starts["torch.compile default"], starts["torch.compile max-autotune"]) == (2, 1)
    assert any("out of memory" in each.reason for each in study.progress.plans)


def test_a_kernel_that_runs_out_of_memory_is_tried_once_more(write, tmp_path, monkeypatch):
    def crowded(*arguments):
        monkeypatch.setattr(WorkloadBench, "race", race)
        raise WorkloadFailed("torch.OutOfMemoryError: CUDA out of memory.")

    race = WorkloadBench.race
    monkeypatch.setattr(WorkloadBench, "race", crowded)
    how = {"device": "cpu", "only": ["Slow"], "eager_only": True, "attempts": 1, "start_from": QUICK}
    study = kernelloop.optimize(write("workload.py", WORKLOAD.format(while_compiling="pass")), tmp_path / "fast", **how)
    assert study.progress.plan == "kernels"


def test_the_rest_is_compiled_while_the_first_kernel_is_measured(write, tmp_path, monkeypatch):
    def starting(bench, package, plan, *args, **how):
        if plan.kernels and plan.compile_mode:
            has_begun.set()
        elif plan.kernels:
            overlaps.append(has_begun.wait(30))
        raise WorkloadFailed("A fault.")

    has_begun, overlaps = threading.Event(), []
    monkeypatch.setattr(WorkloadBench, "accelerated", starting)
    monkeypatch.setattr(WorkloadBench, "room_for_compiling", 2)
    path = write("workload.py", WORKLOAD.format(while_compiling="pass"))
    study = kernelloop.optimize(path, tmp_path / "fast", device="cpu", only=["Slow"], start_from=QUICK, attempts=1)
    reasons = {each.name: each.reason for each in study.progress.plans}
    assert overlaps == [True] and "not those that were kept" in reasons["kernels + torch.compile default"]


def test_a_kernel_need_not_wait_until_the_plan_that_it_beats_is_compiled_for_cover(write, tmp_path, monkeypatch):
    def endless(bench, process, plan, cancel):
        has_won.set()
        was_dropped.append(cancel.wait(200))
        raise Cancelled

    def late_search(*arguments):
        assert has_won.wait(200)
        return search(*arguments)

    has_won, was_dropped, search = threading.Event(), [], GatewayBackend.search
    monkeypatch.setattr("kernelloop.optimizer.study.compiled_plans", lambda *_, **__: [Plan(compile_mode="default")])
    monkeypatch.setattr(Contest, "_has_a_long_cover", lambda *_: True)
    monkeypatch.setattr(Contest, "_compile_around", lambda *_: None)
    monkeypatch.setattr(WorkloadBench, "compile_cover", endless)
    monkeypatch.setattr(GatewayBackend, "search", late_search)
    source = ONLY_A_PRODUCT.replace("return x @", "time.sleep(0.004)\n        return x @")  # Compiled, it waits too.
    how = {"device": "cpu", "only": ["Slow"], "attempts": 1, "start_from": QUICK.replace("x + x", "x @ x.T")}
    progress = kernelloop.optimize(write("workload.py", source), tmp_path / "fast", **how).progress
    (overtaken,) = (each for each in progress.plans if each.name == "torch.compile default")
    assert (progress.plan, was_dropped, overtaken.reason) == ("kernels", [True], "kernels does better.")
    assert overtaken.seconds


def test_a_package_need_not_wait_for_the_search_for_operators(write, tmp_path, monkeypatch):
    def slow_profile(bench, *args, is_outline, **how):
        if not is_outline:
            eventually((tmp_path / "fast").exists, 200)
            raise Cancelled
        return profile(bench, *args, is_outline=True, **how)

    profile, steps = WorkloadBench.profile, []
    monkeypatch.setattr(WorkloadBench, "profile", slow_profile)
    monkeypatch.setattr(Contest, "_has_a_long_cover", lambda *_: True)
    monkeypatch.setattr(WorkloadBench, "room_for_compiling", 2)
    path = write("workload.py", ONLY_A_PRODUCT)
    study = kernelloop.optimize(path, tmp_path / "fast", device="cpu", on_step=steps.append)
    assert study.progress.plan.startswith("torch.compile") and study.progress.chosen is None
    assert next(x for x in steps if x.startswith(("plans: ", "racing "))).startswith("plans: ")


def test_a_target_under_autocast_is_judged_and_served_under_it(write, tmp_path):
    source = WORKLOAD.format(while_compiling="pass").replace("x * 2", "x @ x.new_ones(8, 8).triu()")
    source = source.replace("def run(", "@torch.autocast('cpu')\ndef run(").replace("def cover(", "def unused(")
    kernel = QUICK.replace("x + x", "x @ x.new_ones(8, 8).triu()")
    how = {"device": "cpu", "only": ["Slow"], "eager_only": True, "attempts": 1}
    study = kernelloop.optimize(write("workload.py", source), tmp_path / "fast", start_from=kernel, **how)
    assert study.progress.plan == "kernels", study.progress.decisions
    script = """
import torch, fast, workload
model = fast.accelerate(workload.get_model())
with torch.no_grad():
    workload.run(model)
    served = fast.usage(model).kernel_calls
    assert served and model.slow(torch.ones(9, 8)).dtype == torch.float32 and fast.usage(model).kernel_calls == served
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


MISLEADING = """
import time
import torch
from torch import nn

class Expert(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh())

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range(3))

    def forward(self, x, scale):
        time.sleep(0.002)
        return scale * sum(expert(x) for expert in self.experts)

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, scale):
        for block in self.blocks:
            x = block(x, scale)
        return x

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, x):
        return x + 1

def get_model():
    return Pair()

def run(model):
    time.sleep(0.2)
    return [model(model.encoder(torch.randn(4, 8), scale)) for scale in torch.rand(3).tolist()]
"""


def test_a_profile_nests_its_targets_and_shows_the_time_outside_the_model(cli, write):
    write("work.py", MISLEADING)
    profile, printed = result_of(cli("profile", "work.py", "--device", "cpu", "--json"))
    targets = {each["name"]: each for each in profile["targets"]}
    assert targets["Pair"]["share"] >= targets["Encoder"]["share"] >= targets["Block"]["share"] > 0
    assert profile["bound_by"] == "the host" and profile["outside_model"] + targets["Pair"]["share"] == pytest.approx(
        1, 0.01
    )
    assert targets["Encoder"]["is_stack"] and not targets["Block"]["is_stack"] and targets["Block"]["problem"]
    assert "\n Pair " in printed and "\n     Block " in printed and "Outside the model" in printed


@pytest.mark.parametrize("cause", ["other settings", "a refuted kernel"])
def test_a_resumed_study_removes_the_package_of_a_leader_that_it_withdraws(cause, write, tmp_path, monkeypatch):
    def stopped(contest):
        raise Cancelled

    def refuted(*_):
        raise Refused("It failed when it was measured again.", "refuted", 409)

    path, out = write("workload.py", WORKLOAD.format(while_compiling="pass")), tmp_path / "fast"
    how = {"device": "cpu", "only": ["Slow"], "eager_only": True, "attempts": 1, "start_from": QUICK}
    with monkeypatch.context() as patch:
        patch.setattr(Contest, "conclude", stopped)
        assert kernelloop.optimize(path, out, **how).progress.plan == "kernels" and out.exists()
    if cause == "other settings":
        monkeypatch.setattr(Heats, "run", lambda *_, **__: "It changes the model's outputs.")
        how["seconds"] = 600
    else:
        monkeypatch.setattr(GatewayBackend, "judged_kernel", refuted)
    assert kernelloop.optimize(path, out, resume=True, **how).progress.plan == "eager" and not out.exists()


@pytest.mark.parametrize(("failure", "is_out"), [("An illegal memory access.", True), ("CUDA out of memory.", False)])
def test_a_leaders_failure_as_a_rival_is_not_its_challengers(failure, is_out, write, tmp_path, monkeypatch):
    def crash(*_):
        raise WorkloadFailed(failure)

    def racing(bench, ours, others):
        if others and not crashed:
            crashed.extend(others.values())
            crashed[0].ask = crash
        return race(bench, ours, others)

    crashed, race = [], WorkloadBench.race
    monkeypatch.setattr(WorkloadBench, "race", racing)
    plans = [Plan(compile_mode="default"), Plan(compile_mode="max-autotune")]
    monkeypatch.setattr("kernelloop.optimizer.study.compiled_plans", lambda *_, **__: plans)
    monkeypatch.setattr(Contest, "conclude", lambda _: None)
    path = write("workload.py", ONLY_A_PRODUCT)
    progress = kernelloop.optimize(path, tmp_path / "fast", device="cpu", memory=False).progress
    withdrawn = [each.plan.name for each in progress.trials if each.is_out]
    assert crashed and withdrawn == ["torch.compile default"] * is_out and progress.plan.startswith("torch.compile")
