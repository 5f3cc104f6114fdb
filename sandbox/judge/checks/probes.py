"""Runs every probe on every case, and records what held. A probe that is left out leaves its property untested."""

import json
from collections.abc import Callable
from functools import partial

import torch

from kernelloop.errors import ProblemError

from ....problems.task import Case
from ....runtime.manifest import Property
from ...verdict import CoverageStatus
from ..calls import Call
from ..coverage import CoverageLog
from ..faults import Rejected
from ..pair import ModelPair
from .cases import has_time_for
from .domain import probe_domain
from .probing import complaint
from .streams import probe_stream
from .weights import probe_weights

Probe = Callable[[], list[CoverageStatus]]


def probe_cases(pair: ModelPair, coverage: CoverageLog) -> None:
    """Other values come last, since they may end the runner, or trip an assertion in the reference on the GPU."""
    by_model: dict[str, list[Case]] = {}
    for case in pair.context.task.cases:
        by_model.setdefault(json.dumps(case.init, default=repr), []).append(case)
    probes: list[tuple[Property, list[Case], Probe]] = []

    def add_each(name: Property, cases: list[Case], probe: Callable[[ModelPair, Case], CoverageStatus]) -> None:
        probes.extend((name, [case], lambda case=case: [probe(pair, case)]) for case in cases)

    for cases in by_model.values():
        if pair.context.device.type == "cuda":
            add_each("streams", cases, probe_stream)
        if pair.context.task.has_gradients:
            add_each("inference", cases, _probe_without_gradients)
        probes.append(("live_weights", cases, partial(probe_weights, pair, cases)))
    for cases in reversed(by_model.values()):
        add_each("values", cases, probe_domain)
    for name, cases, probe in probes:
        try:
            findings = probe() if _can_probe(pair, cases[0]) else []
        except (torch.OutOfMemoryError, Rejected, ProblemError) as error:
            findings = []
            is_runners = isinstance(error, Rejected) and error.verdict.code == "out_of_memory"
            if is_runners or isinstance(error, torch.OutOfMemoryError):
                # Beside other attempts, these words have the worker judge it again alone.
                pair.context.warn("not_probed", f"The probe of {name} ran out of memory, and was left out.")
        except torch.AcceleratorError:  # The verdict stands, and this judge retires.
            return pair.context.warn("not_probed", f"The reference failed on the GPU in the probe of {name}.")
        for case, finding in zip(cases, findings, strict=False):
            coverage.record(case, name, finding)
        if (not findings or "untested" in findings) and "narrow_domain" not in pair.context.warnings:
            pair.context.warn("not_probed", f"The probe of {name} could not be made for {cases[0].name}.")


def _can_probe(pair: ModelPair, case: Case) -> bool:
    pair.reference.case = case
    return pair.runner.alive and has_time_for(pair, calls=10)


def _probe_without_gradients(pair: ModelPair, case: Case) -> CoverageStatus:
    call = pair.context.new_call(case, "inference")
    pair.start_variation(case, "without gradients")
    if fault := complaint(pair, Call(pair.context.task.without_gradients(call.inputs), call.seed)):
        message = f"It is right with gradients, but not under torch.no_grad(). {fault.verdict.feedback}"
        pair.context.warn("fragile_backward", message)
    return "failed" if fault else "held"
