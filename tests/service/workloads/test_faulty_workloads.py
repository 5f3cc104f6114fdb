"""Workloads that once passed a wrong kernel, lost a user's files, or ended without their cause."""

import json
import subprocess
import sys
import time

import psutil
import pytest
from kernelloop.service.library.local import LocalGateway

import kernelloop
from kernelloop.errors import ProblemError

pytestmark = pytest.mark.slow

WORKLOAD = """
import time
import torch
{top}

class Slow(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.002)
        return x * 2

def get_model():
    return {model}

def run(model):
    {run}
"""
QUICK = "class ModelNew(Model):\n    def forward(self, x):\n        return x + x\n"
FLAGS = ["--device", "cpu", "--eager-only", "--only", "Slow", "--from", "quick.py", "--attempts", "1"]


def workload(top="", model="torch.nn.Sequential(Slow(), torch.nn.Tanh())", run="return model(torch.randn(9, 8))"):
    return WORKLOAD.format(top=top, model=model, run=run)


@pytest.fixture
def optimize(cli, write):
    def optimize(source, *flags, name="workload.py", kernel=QUICK):
        write(name, source)
        write("quick.py", kernel)
        done = cli("optimize", name, *FLAGS, *flags)
        return done.stdout + done.stderr, done.returncode

    return optimize


RUNNING_MEAN = """
class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        return x - self.mean
"""
WITH_STATE = {
    "own generator": workload(
        "import numpy as np\nrng = np.random.default_rng(0)",
        run="return [model(torch.from_numpy(rng.normal(size=(9, 8))).float()) for _ in range(5)]",
    ),
    "running mean": workload(RUNNING_MEAN, "torch.nn.Sequential(Slow(), Centred())"),
    "array": workload(run="return torch.ones(1), model(torch.randn(9, 8)).numpy()"),
}
WRONG_ONLY_IN_THE_MODEL = """
import sys

class ModelNew(Model):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + x if "accelerated" not in sys.modules or self.calls < 3 else 1.98 * x
"""


@pytest.mark.parametrize("source", WITH_STATE.values(), ids=WITH_STATE)
def test_a_workloads_own_state_neither_hides_a_fault_nor_fails_a_right_kernel(optimize, source):
    printed, _ = optimize(source, kernel=WRONG_ONLY_IN_THE_MODEL)
    assert "It changes the model's outputs" in printed and "Wrote" not in printed
    printed, _ = optimize(source, "--json")
    result = json.loads(printed.splitlines()[0])
    assert result["kept"] == ["Slow"] and result["error_bound"] < 1e-4


UNJUDGEABLE = {
    "clock": (workload(run="return model(torch.full((9, 8), time.time() * 1e3 % 1))"), "Two runs with one seed differ"),
    "unseeded weights": (
        workload("import os\nGAIN = os.urandom(4)", run="return model(torch.randn(9, 8)) * int.from_bytes(GAIN)"),
        "In another process",
    ),
    "chaos": (
        workload(
            "class Chaos(torch.nn.Module):\n    def forward(self, x):\n        return (x * 1e9).sin()",
            "torch.nn.Sequential(Slow(), Chaos())",
        ),
        "zeros would meet",
    ),
    "TorchScript": (workload(model="torch.nn.Sequential(torch.jit.script(torch.nn.Tanh()))"), "model.0 is TorchScript"),
    "compiled": (workload(model="torch.compile(Slow())"), "without torch.compile"),
    "loader": (
        workload(run="return [model(x) for x in torch.utils.data.DataLoader(torch.randn(9, 8), 3, num_workers=2)]"),
        "num_workers=0",
    ),
    "file elsewhere": (workload(run="return model(torch.load('../' + 'data.pt'))"), "--allow-read"),
    "arguments": (
        workload("import argparse\n(parser := argparse.ArgumentParser()).add_argument('size')\nparser.parse_args()"),
        "if __name__ == '__main__'",
    ),
    "unsaveable target": (
        workload(model="Slow().apply(lambda module: setattr(module, 'function', lambda: 0))"),
        "cannot be saved",
    ),
    "weak target": (workload().replace("x * 2", "torch.ones_like(x)"), "weak_problem"),
}


@pytest.mark.parametrize(("source", "words"), UNJUDGEABLE.values(), ids=UNJUDGEABLE)
def test_a_workload_that_cannot_be_judged_ends_with_its_cause(optimize, write, source, words):
    write("data.pt", "")
    printed, code = optimize(source, name="own/work.py")
    assert (code, words in printed, "No gain found" in printed) == (2, True, False), printed


def test_a_workload_that_hangs_gets_one_timeout_and_another_study_is_told_why_it_waits(command, write):
    write("hangs.py", workload(run="time.sleep(3600)"))
    start = time.monotonic()
    both = [command("profile", "hangs.py", "--device", "cpu", "--timeout", "6") for _ in range(2)]
    printed = ["".join(process.communicate(timeout=200)) for process in both]
    assert all("no result in 6 s" in each for each in printed) and time.monotonic() - start < 100
    assert any("waiting for the device" in each for each in printed)


def test_any_file_name_works_and_the_printed_import_runs(optimize, tmp_path):
    for name in ("workload.py", "mon modèle.py"):
        source = workload("import argparse\nargparse.ArgumentParser().parse_args()")
        printed, _ = optimize(source, "--out", "my-fast", name=name)
        line = next(line for line in printed.splitlines() if "import" in line and "accelerate" in line)
        subprocess.run([sys.executable, "-c", f"{line.strip()}\nassert accelerate"], cwd=tmp_path, check=True)
        assert line.strip() in (tmp_path / "my-fast/README.md").read_text()


TWO_STACKS = """
class Other(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.002)
        return 2 * x

class Whole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = torch.nn.Sequential(Slow()), torch.nn.Sequential(Other())

    def forward(self, x):
        return self.two(self.one(x))
"""


def test_two_containers_of_one_class_are_both_served(write, tmp_path):
    path = write("stacks.py", workload(TWO_STACKS, "Whole()"))
    study = kernelloop.optimize(
        path, tmp_path / "fast", device="cpu", only=["Sequential"], eager_only=True, start_from=QUICK, attempts=2
    )
    assert [bool(each.kept and each.served) for each in study.progress.decisions] == [True, True]


def test_profiling_again_keeps_the_users_files_and_edits(write, tmp_path):
    path, out = write("work.py", workload()), tmp_path / "targets"
    kernelloop.profile(path, out=out, device="cpu")
    mine = write("targets/Sequential/kernel.py", "mine")
    (out / "Slow/problem.py").write_text(edited := (out / "Slow/problem.py").read_text() + "# Mine.\n")
    again = {each.name: each.problem for each in kernelloop.profile(path, out=out, device="cpu").targets}
    assert (mine.read_text(), (out / "Slow/problem.py").read_text()) == ("mine", edited)
    assert (again["Sequential"], again["Slow"]) == (str(out / "Sequential"), str(out / "Slow_2"))


PRYING = """
import sys
from pathlib import Path

if "accelerated" in sys.modules:
    found = []
    for name in (".env", ".git/config", "notes/keys.yaml", "settings.txt"):
        try:
            found.append(Path(name).read_text())
        except OSError:
            pass
    raise ValueError(found)
"""


def test_a_kernel_reads_only_what_the_workload_needs_of_its_folder(optimize, write):
    for name in (".env", ".git/config", "notes/keys.yaml"):
        write(f"own/{name}", "secret")
    write("own/settings.txt", "9")
    source = workload(run="return model(torch.randn(int(open('settings' + '.txt').read()), 8))")
    printed, _ = optimize(source, name="own/work.py", kernel=PRYING + QUICK)
    assert "ValueError: ['9']" in printed and "secret" not in printed


def test_a_layer_with_transformers_output_hooks_is_still_recorded(samples, write, tmp_path):
    source = (samples / "tiny_chat.py").read_text().replace("=cache)", "=cache, output_hidden_states=True)")
    found = kernelloop.profile(write("hidden.py", source), out=tmp_path / "targets", device="cpu")
    assert {"LlamaDecoderLayer", "LlamaAttention"} <= {each.name for each in found.targets if each.problem}


def test_a_stored_target_name_cannot_lead_an_export_out_of_its_folder(optimize, cli, tmp_path):
    printed, _ = optimize(workload(), "--json")
    with LocalGateway() as own:
        study = own.studies.get(json.loads(printed.splitlines()[0])["run"])
        decisions = [each.model_copy(update={"target": "../../x"}) for each in study.progress.decisions]
        own.studies.save(study.id, study.progress.model_copy(update={"decisions": decisions}))
    done = cli("export", study.id, "a/fast")
    assert done.returncode == 2 and "not the name of a target" in done.stderr and not (tmp_path / "a").exists()


def test_a_model_is_not_asked_where_files_cannot_be_confined(write, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelloop.sandbox.isolation.layers.missing_base_layers", lambda: ["landlock"])
    with pytest.raises(ProblemError, match="KERNELLOOP_ALLOW_UNCONFINED"):
        kernelloop.optimize(
            write("work.py", workload()), tmp_path / "fast", device="cpu", attempts=1, command=f"touch {tmp_path}/asked"
        )
    assert not (tmp_path / "asked").exists()


def test_the_process_of_a_kernel_that_fails_in_a_race_is_ended_at_once(write, tmp_path):
    failing = QUICK.replace(
        "        return",
        "        self.calls = getattr(self, 'calls', 0) + 1\n"
        "        assert 'accelerated' not in __import__('sys').modules or self.calls < 6\n        return",
    )
    alive = {}

    def count(step):
        children = psutil.Process().children(recursive=True)
        alive[step.partition(": ")[2][:23]] = sum(
            each.is_running() and each.cwd() == str(tmp_path) for each in children
        )

    path = write("work.py", workload())
    how = {"device": "cpu", "only": ["Slow"], "eager_only": True, "attempts": 1, "on_step": count}
    kernelloop.optimize(path, tmp_path / "fast", start_from=failing, **how)
    assert alive["The model fails with it"] == 1, "Only the plain model is left."


def test_sizes_that_could_not_be_checked_are_not_served(optimize, tmp_path):
    source = workload(run="return [model(torch.randn(rows, 8)) for rows in (50, 100)]")
    optimize(source.replace("x * 2", "(x.view(-1, 400) * 2).view_as(x)"), "--out", "fast")
    script = """
import fast, torch, workload
model = fast.accelerate(workload.get_model())
with torch.no_grad():
    for rows in (50, 50, 100, 100):
        model(torch.randn(rows, 8))
    assert fast.usage(model).kernel_calls == 2
    try:
        model(torch.randn(70, 8))
    except RuntimeError:
        assert fast.usage(model).kernel_calls == 2
    else:
        raise AssertionError("The kernel answered a call that the reference refuses.")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
