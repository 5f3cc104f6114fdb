import json
import os
import signal
import subprocess
import sys

import pytest
from kernelloop.problems.source.problem_sets import find_problem_set

pytestmark = pytest.mark.slow

PROBLEM = """
    import torch
    class Model(torch.nn.Module):
        def forward(self, x): return x * 2
    def get_inputs(): return [torch.randn(4096)]
    def get_init_inputs(): return []
"""
RIGHT = "class ModelNew(Model):\n    def forward(self, x): return x + x\n"
COMMAND = [sys.executable, "-m", "kernelloop.cli.main"]


@pytest.fixture
def kernelloop(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_HOME", str(tmp_path / "home"))

    def run(*arguments, **variables):
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.fixture
def checkout(write, tmp_path):
    for number in (1, 2, 3, 10):
        write(f"my checkout/KernelBench/level1/{number}_Double.py", PROBLEM)
    return tmp_path / "my checkout"


def test_public_sets_are_named(samples):
    assert list(find_problem_set(samples)) == ["robust-robust-backward", "robust-robust"]
    assert list(find_problem_set(samples / "gpumode")) == ["gpumode-scale"]


def test_an_imported_checkout_is_listed_and_shown(kernelloop, checkout, write):
    write("my checkout/KernelBench/level2/1_Broken.py", "def (")
    imported = json.loads(kernelloop("problems", "import", checkout, "--json").stdout)
    assert imported["imported"] == ["L1-1", "L1-2", "L1-3", "L1-10"]
    assert "line 1" in imported["skipped"]["L2-1"]
    listed = kernelloop("problems", "list", "l1-").stdout
    assert [line.split()[0] for line in listed.splitlines()[1:]] == imported["imported"]
    assert "x * 2" in kernelloop("problems", "show", "L1-10").stdout


def test_a_new_problem_passes_its_audit_and_is_never_overwritten(kernelloop, tmp_path):
    assert kernelloop("problems", "new", tmp_path / "mine").returncode == 0
    again = kernelloop("problems", "new", tmp_path / "mine")
    assert (again.returncode, "exists" in again.stderr) == (2, True)
    audit = kernelloop("problems", "audit", tmp_path / "mine", "--device", "cpu", "--size", "rows=8")
    assert "float32[8, 1024]" in audit.stdout
    assert "nothing wrong" in audit.stdout


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_run_folder_is_judged_across_an_interruption(kernelloop, checkout, write, how):
    sources = {1: RIGHT, 2: RIGHT.replace("x + x", "x + 1"), 3: ""}
    for number, source in sources.items():
        write(f"my checkout/runs/r/level_1_problem_{number}_sample_0_kernel.py", source)
    run = write("my checkout/runs/r/eval_results.json", '{"1": []}').parent
    arguments = ["bench", str(run), "--device", "cpu", "--jobs", "1", "--json"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as first:
        assert "L1-1 sample 0: correct" in first.stderr.readline()
        first.send_signal(how)
        assert first.wait() == 130

    second = kernelloop(*arguments)
    assert "L1-1 " not in second.stderr
    scores = json.loads(second.stdout)
    assert scores["statuses"] == {"correct": 1, "incorrect": 1, "invalid": 1}
    assert (scores["fast_p"]["0"], scores["fast_p_of_attempted"]["0"]) == (1 / 4, 1 / 3)
    results = json.loads((run / "eval_results.json").read_text())
    outcomes = {number: (entry["compiled"], entry["correctness"]) for number, (entry,) in results.items()}
    assert outcomes == {"1": (True, True), "2": (True, False), "3": (False, False)}
    assert 0 < results["1"][0]["runtime"] < 10
    assert results["2"][0]["runtime"] == -1
    assert (run / "eval_results.earlier.json").read_text() == '{"1": []}'


def test_a_run_folder_without_its_problems_says_where_to_get_them(kernelloop, write):
    done = kernelloop("bench", write("a/b/r/level_2_problem_7_sample_0_kernel.py", RIGHT).parent)
    assert done.returncode == 2
    assert "L2-7" in done.stderr and "--kernelbench" in done.stderr


def test_doctor_passes_here_and_names_a_fix_for_each_fault(kernelloop, write):
    assert kernelloop("doctor").returncode == 0
    done = kernelloop("doctor", "--json", CXX="no-such-compiler", KERNELLOOP_HOME=str(write("a file", "") / "home"))
    broken = {each["part"]: each["fix"] for each in json.loads(done.stdout)["findings"] if each["state"] == "broken"}
    assert done.returncode == 1
    assert "g++" in broken["compiler"]
    assert "KERNELLOOP_HOME" in broken["database"]
