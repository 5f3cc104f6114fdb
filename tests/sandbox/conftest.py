import textwrap

import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options

IMPORTS = "import os, sys, time, torch, torch.nn as nn, torch.nn.functional as F\n"


def module_source(name, forward, init="pass", arguments="x"):
    """The body of `forward` starts on line 6, if `init` is one line."""
    forward, init = (textwrap.indent(textwrap.dedent(body).strip(), " " * 8) for body in (forward, init))
    return (
        f"{IMPORTS}class {name}(nn.Module):\n    def __init__(self):\n        super().__init__();{init[7:]}\n"
        f"    def forward(self, {arguments}):\n{forward}\n"
    )


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def judge(evaluator):
    """Judges one `forward` body against another. Untimed, unless `stop_after=None`."""

    def run(reference, candidate, inputs="torch.randn(40, 50)", *, init="pass", own_init=None, extra="", **options):
        arguments = options.pop("arguments", "x")
        problem = module_source("Model", reference, init, arguments)
        problem += f"def get_inputs():\n    return [{inputs}]\ndef get_init_inputs():\n    return []\n"
        problem += textwrap.dedent(extra)
        source = module_source("ModelNew", candidate, own_init or init, arguments)
        options = Options(**{"device": "cpu", "stop_after": "check"} | options)
        return evaluator.evaluate(problem_from_source("sample", problem), source, options)

    return run
