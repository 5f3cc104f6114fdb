"""A problem of SOL-ExecBench or flashinfer-bench. The reference is `run` in reference.py, and cases.json has the rest.

A candidate is a solution's JSON, a file with a function `run`, or `class ModelNew(Model)`. A `run` with more arguments
than the reference's is handed its outputs after its inputs, and fills them.
"""

import inspect
import runpy
import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER))
from trace_support import drawing, matching, solutions  # noqa: E402

SET = matching.WorkloadSet(FOLDER)
REFERENCE = runpy.run_path(str(FOLDER / "reference.py"))
SHAPES = [{"workload": number, **case["given"]} for number, case in enumerate(SET.cases)]


class Model(torch.nn.Module):
    function = staticmethod(REFERENCE["run"])
    fills_outputs = False

    def forward(self, *inputs):
        if not self.fills_outputs:
            return SET.in_order(self.function(*inputs), inputs)
        self.function(*inputs, *(outputs := SET.new_outputs(inputs)))
        return SET.in_order(outputs, inputs)


def get_init_inputs():
    return []


def get_inputs(workload=0, **_axes):
    return drawing.inputs_of(SET, SET.cases[workload], REFERENCE.get(SET.facts["custom_inputs_entrypoint"]))


if SET.facts["op_type"] == "sampling":
    RNG = "distribution"
else:

    def check_output(inputs, output):
        return matching.complaint(SET, inputs, output, Model()(*inputs))


def _model_of(function, fills_outputs):
    return type("ModelNew", (Model,), {"function": staticmethod(function), "fills_outputs": fills_outputs})


def model_from(names):
    if not callable(function := names.get("run")):
        return None
    required = [
        x for x in inspect.signature(function).parameters.values() if x.default is x.empty and x.kind < x.VAR_POSITIONAL
    ]
    return _model_of(function, len(required) > len(SET.cases[0]["inputs"]))


def model_of_solution(entry_file):
    return _model_of(*solutions.load(Path(entry_file).parent))
