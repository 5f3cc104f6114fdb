"""One fork parent serves all that a process judges and studies."""

import subprocess
import sys

import psutil
import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.host.fork_server import ForkServer
from kernelloop.sandbox.options import Options
from service_harness import PROBLEM, candidate, eventually

pytestmark = pytest.mark.slow


def parents_with(threads):
    return [
        each
        for each in psutil.Process().children()
        if "kernelloop.sandbox.zygote" in each.cmdline() and each.environ().get("OMP_NUM_THREADS") == threads
    ]


def test_it_is_shared_started_again_with_its_imports_and_ends_with_its_last_holder(monkeypatch, tmp_path):
    def printed():
        source = candidate() + "import sys; print('preloaded', 'wave' in sys.modules)"
        verdict = evaluator.evaluate(problem_from_source("relu", PROBLEM), source, options)
        assert verdict.status == "correct", verdict.feedback
        return verdict.output

    monkeypatch.setenv("OMP_NUM_THREADS", "3")  # No other test's parent has this environment.
    options = Options(device="cpu", stop_after="check")
    with Evaluator() as evaluator:
        evaluator.start("cpu")
        with ForkServer.held("cpu", tmp_path, ["wave"]):
            (parent,) = parents_with("3")
        assert "preloaded True" in printed() and parents_with("3") == [parent]
        parent.kill()
        eventually(lambda: parent.status() == psutil.STATUS_ZOMBIE)
        printed()  # This one has the runner that was started ahead.
        assert "preloaded True" in printed() and len(parents_with("3")) == 1
    assert not parents_with("3") and tmp_path.exists()


KILLED_AT_ONCE = """
import os, sys
from pathlib import Path
from kernelloop.sandbox.host.fork_server import ForkServer

with ForkServer.held("cpu", Path(sys.argv[1], "one"), ()), ForkServer.held("cpu", Path(sys.argv[1], "two"), ()):
    os._exit(0)
"""


def test_it_removes_the_folder_of_each_holder_that_was_killed(monkeypatch, tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    subprocess.run([sys.executable, "-P", "-c", KILLED_AT_ONCE, tmp_path], check=True)
    eventually(lambda: not any(tmp_path.iterdir()))
