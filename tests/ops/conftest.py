import copy
from types import SimpleNamespace

import pytest
import torch
from kernelloop.agent.proposers.library_starters import entry_source
from kernelloop.ops.matching.steps import ProgramStep
from kernelloop.optimizer.workload.matches import match_operators
from kernelloop.optimizer.workload.recorder import sample_calls
from kernelloop.optimizer.workload.targets import groups_of


@pytest.fixture
def gains_anywhere(monkeypatch):
    """A CPU then gets the programs that only pay on a GPU."""
    monkeypatch.setattr(ProgramStep, "gains", property(lambda step: True, lambda step, value: None))


@pytest.fixture
def match():
    """Matches a model's modules in `run(model)`. The result can put their programs into a copy of the model."""

    def match(model, run):
        generator = torch.Generator().manual_seed(1)
        model = model.eval().requires_grad_(False)
        for weight in model.parameters():  # Ones and zeros would hide a weight that was left out.
            weight += 0.2 * torch.randn(weight.shape, generator=generator) * (weight.dim() == 1)
        groups = [each for each in groups_of(model) if not hasattr(next(iter(each.instances.values())), "dummy_inputs")]
        found = match_operators(groups, sample_calls(groups, lambda: run(model)))

        def fused(*names):
            """With the operators' references as their kernels. It lists the programs that it runs in `ran`."""
            twin = copy.deepcopy(model)
            ran = []
            for group in (each for each in groups if each.name in (names or found.programs)):
                source = entry_source(found.programs[group.name], "reference")
                source = source.replace("kernelloop_ops", "kernelloop.ops")
                exec(source, entry := {})
                for name in found.programs[group.name].operators:
                    entry[name] = lambda *args, name=name, own=entry[name], **kwargs: (
                        ran.append(name) or own(*args, **kwargs)
                    )
                for path in group.instances:
                    candidate = entry["ModelNew"](copy.deepcopy(model.get_submodule(path)))
                    twin.get_submodule(path).forward = candidate.forward
            return twin, ran

        counts = {each.operator: each.count for each in found.matches}
        misses = {(each.operator, each.module): each.reason for each in found.near_misses}
        return SimpleNamespace(
            counts=counts, misses=misses, programs=found.programs, structures=found.structures, fused=fused
        )

    with torch.no_grad():
        yield match
