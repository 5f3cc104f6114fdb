"""Each operator's kernels against its reference. The cases are in `samples/operator_cases.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(samples):
    def run(script, *arguments, **env):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        argv, env = [sys.executable, samples / script, *arguments], os.environ | env | {"PATH": path}
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    return run


def test_those_for_the_cpu(run):
    run("operator_cases.py", "cpu", "cpu", OMP_NUM_THREADS="2", GOMP_SPINCOUNT="0")


def test_those_for_a_gpu_in_tritons_interpreter(run):
    run("operator_cases.py", "cuda", "cpu", TRITON_INTERPRET="1")


def test_those_for_a_gpu_compile(run):
    run("compile_operators.py")


@pytest.mark.gpu
def test_those_for_a_gpu_on_one(run):
    run("operator_cases.py", "cuda", "cuda")
