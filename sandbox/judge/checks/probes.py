"""Runs every probe on every case, and records what held. A probe that is left out leaves its property untested."""

import json
from collections.abc import Callable
from functools import partial

import torch

from kernelloop.errors import ProblemError

from ....problems.task import Case
from ...machine_faults import LOW_MEMORY
from ...verdict import CoverageStatus, CoveredProperty
from ..coverage import CoverageLog
from ..faults import Rejected
from ..pair import ModelPair
from . import autograd
from .cases import has_time_for
from .domain import probe_domain
from .streams import probe_stream
from .weights import probe_weights

Probe = Callable[[], list[CoverageStatus]]


def probe_cases(pair: ModelPair, coverage: CoverageLog) -> None:
    """Runs the probes, the safest first.

    Other values come late, since they may end the runner, or trip an assertion in the reference on the GPU. After them
    come only the uses that no export serves.
    """
    by_model: dict[str, list[Case]] = {}
    for case in pair.context.task.cases:
        by_model.setdefault(json.dumps(case.init, default=repr), []).append(case)
    probes: list[tuple[CoveredProperty, list[Case], Probe]] = []

    def add_each(name: CoveredProperty, cases: list[Case], probe: Callable[[ModelPair, Case], CoverageStatus]) -> None:
        probes.extend((name, [case], lambda case=case: [probe(pair, case)]) for case in cases)

    for cases in by_model.values():
        if pair.context.device.type == "cuda":
            add_each("streams", cases, probe_stream)
        probes.append(("live_weights", cases, partial(probe_weights, pair, cases)))
        if pair.context.task.has_gradients:
            add_each("inference", cases, autograd.probe_inference)
            add_each("two_forwards", cases, autograd.probe_two_forwards)
            add_each("retained_graph", cases, autograd.probe_retained_graph)
            add_each("upstream_layouts", cases, autograd.probe_upstream_layouts)
    for cases in reversed(by_model.values()):
        add_each("values", cases, probe_domain)
    for cases in by_model.values() if pair.context.task.has_gradients else []:
        add_each("frozen", cases, autograd.probe_frozen)
        add_each("second_derivative", cases, autograd.probe_second_derivative)
    for name, cases, probe in probes:
        try:
            findings = probe() if _can_probe(pair, cases[0]) else []
        except (torch.OutOfMemoryError, Rejected, ProblemError) as error:
            findings = []
            is_runners = isinstance(error, Rejected) and error.verdict.code == "out_of_memory"
            if is_runners or isinstance(error, torch.OutOfMemoryError):
                pair.context.warn("not_probed", f"The probe of {name} ran out of memory, and was left out.")
                pair.context.warn(LOW_MEMORY, "A probe was left out for want of memory.")
        except torch.AcceleratorError:  # The verdict stands, and this judge retires.
            return pair.context.warn("not_probed", f"The reference failed on the GPU in the probe of {name}.")
        for case, finding in zip(cases, findings, strict=False):
            coverage.record(case, name, finding)
        is_missing = (not findings or "untested" in findings) and name != "second_derivative"
        if is_missing and "narrow_domain" not in pair.context.warnings:
            pair.context.warn("not_probed", f"The probe of {name} could not be made for {cases[0].name}.")


def _can_probe(pair: ModelPair, case: Case) -> bool:
    pair.reference.case = case
    return pair.runner.alive and has_time_for(pair, calls=10)
