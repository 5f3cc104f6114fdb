"""Ranks a workload's targets, and keeps the calls from which a problem can be written for each."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ...problems.tensors.contents import byte_count
from .matches import ModelMatches, match_operators
from .recorder import KeptCall, sample_calls, write_target
from .report import TrainingProfile, WorkloadProfile, WorkloadTarget
from .shares import Exercise, Rates, Shares, Work, find_stacks, measure_shares, seconds_of
from .targets import ModuleGroup, groups_of

LEAST_SHARE = 0.01
MOST_TARGETS = 24
_LARGEST_STACK = 2**28
"""No search takes a stack unless it is asked to, so the weights of a larger one are not written out."""


class Exercises(NamedTuple):
    """Each does the same work whenever it is called."""

    run: Exercise
    timed: Exercise
    """The run as a plan will make it. Kernels are timed on its calls."""
    untimed: Sequence[Exercise]


class Timings(NamedTuple):
    """The part of a profile for which the device must be idle."""

    seconds: float
    shares: Shares
    work: Work
    rates: Rates
    training: TrainingProfile | None


@dataclass
class Recordings:
    """A problem takes long to write, so that waits until one is wanted."""

    groups: dict[str, ModuleGroup]
    samples: dict[str, list[KeptCall]]
    found: ModelMatches
    device: torch.device

    def write(self, name: str, folder: Path) -> str | None:
        """Once for each target. Returns why it failed, if it did."""
        try:
            if not (samples := self.samples.pop(name)):
                raise ValueError("its calls cannot be copied, or differ between two runs with one seed")
            write_target(self.groups[name], samples, self.found.programs.get(name), self.found.structures[name],
                         self.device, folder)  # fmt: skip
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)
            return f"{name} is left out, since it cannot be saved: {str(error)[:300]}"
        return None


def time_model(
    model: torch.nn.Module, run: Exercise, device: torch.device, work: Work, training: TrainingProfile | None
) -> Timings:
    seconds = seconds_of(run, device)
    shares = measure_shares(groups_of(model), run, device, seconds)
    return Timings(seconds, shares, work, Rates.of(device, work), training)


def profile_model(
    model: torch.nn.Module,
    exercises: Exercises,
    device: torch.device,
    only: list[str],
    timings: Timings,
    *,
    is_outline: bool = False,
) -> tuple[WorkloadProfile, Recordings]:
    """With `only`, just those classes can be recorded. For training none can: no kernel is sought for that."""
    seconds, shares, work, rates, training = timings
    of_layers = find_stacks(groups := groups_of(model), exercises.run)
    called = sorted((each for each in groups if each.name in shares.of), key=lambda each: -shares.of[each.name])
    stacks = of_layers | {each.name for each in called if "" in each.instances and not _is_flat(each, called, shares)}
    named = [each for each in called if {each.name, each.class_name} & set(only)]
    listed = [
        x for at, x in enumerate(called) if x in named or (at < MOST_TARGETS and shares.of[x.name] >= LEAST_SHARE)
    ]
    wanted = named if only else [x for x in listed if x.name not in stacks or _largest_instance(x) <= _LARGEST_STACK]
    found, samples = ModelMatches([], [], {}, {}), {}
    if is_outline and not training:
        samples = {each.name: list[KeptCall]() for each in wanted}
    elif not training:
        # Whether an operator is counted must not depend on its share of the time, which is noisy.
        traced = [x for x in called if x in wanted or x.name not in stacks]
        samples = sample_calls(traced, exercises.timed, exercises.untimed)
        found = match_operators(traced, samples, of_layers - {each.name for each in named})
        samples = {each.name: samples[each.name] for each in wanted}

    def target(group: ModuleGroup) -> WorkloadTarget:
        share, programs = shares.of[group.name], found.programs.get(group.name)
        least = min(rates.floor(work.least_bytes[group.name], work.flops[group.name]) / seconds, share)
        facts = {
            "name": group.name,
            "class": group.class_name,
            "instances": len(group.instances),
            "calls": shares.calls[group.name],
            "share": round(share, 4),
            "most_gain": round(1 / max(1 - share + least, 1e-3), 2),
            "inside": [other.name for other in listed if group.is_inside(other)],
            "share_inside": {name: round(part, 4) for name, part in shares.inside[group.name].items()},
            "is_stack": group.name in stacks,
            "is_recordable": group.name in samples,
            "operators": programs.operators if programs else [],
            "structures": found.structures.get(group.name, []),
        }
        return WorkloadTarget.model_validate(facts)

    outside = max(1 - training.forward - training.backward - training.optimizer, 0) if training else shares.outside
    whole = {
        "bound_by": rates.limiter(work, seconds, outside),
        "outside_model": round(outside, 4),
        "training": training,
        "matches": found.matches,
        "near_misses": found.near_misses,
    }
    profile = WorkloadProfile(seconds=seconds, operators=work.operators, targets=[*map(target, listed)], **whole)
    return profile, Recordings({each.name: each for each in wanted}, samples, found, device)


def _is_flat(whole: ModuleGroup, called: list[ModuleGroup], shares: Shares) -> bool:
    """Whether most of a small model's time lies in its own code and in single layers, outside any block.

    Only a kernel for the whole model can then fuse across the borders of those layers.
    """
    blocks = [x for x in called if x is not whole and any(module._modules for module in x.instances.values())]
    in_blocks = sum(shares.of[x.name] for x in blocks if not any(map(x.is_inside, blocks)))
    return in_blocks < shares.of[whole.name] / 2 and _largest_instance(whole) <= _LARGEST_STACK


def _largest_instance(group: ModuleGroup) -> int:
    return max(byte_count(each.state_dict()) for each in group.instances.values())
