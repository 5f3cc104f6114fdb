"""Ranks a workload's targets, and writes a problem for each."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...problems.tensors.contents import byte_count
from .matches import ModelMatches, match_operators
from .recorder import KeptCall, sample_calls, write_target
from .report import TrainingProfile, WorkloadProfile, WorkloadTarget
from .shares import Exercise, Rates, count_work, find_stacks, measure_shares, seconds_of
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


def profile_model(
    model: torch.nn.Module,
    exercises: Exercises,
    device: torch.device,
    only: list[str],
    folder: Path | None,
    training: TrainingProfile | None = None,
) -> WorkloadProfile:
    """Each problem goes into a subfolder of its target's name. With `only`, just those classes get one.

    Without a `folder` none does, as for training: no kernel is sought for that.
    """
    (run := exercises.run)()
    seconds, groups = seconds_of(run, device), groups_of(model)
    shares = measure_shares(groups, run, device, seconds)
    work, stacks = count_work(groups, run), find_stacks(groups, run)
    rates = Rates.of(device, work)
    called = sorted((each for each in groups if each.name in shares.of), key=lambda each: -shares.of[each.name])
    named = [each for each in called if {each.name, each.class_name} & set(only)]
    listed = [
        x for at, x in enumerate(called) if x in named or (at < MOST_TARGETS and shares.of[x.name] >= LEAST_SHARE)
    ]
    wanted = named if only else [x for x in listed if x.name not in stacks or _largest_instance(x) <= _LARGEST_STACK]
    found, written, notes = ModelMatches([], [], {}, {}), set[str](), list[str]()
    if folder:
        # Whether an operator is counted must not depend on its share of the time, which is noisy.
        traced = [x for x in called if x in wanted or x.name not in stacks]
        samples = sample_calls(traced, exercises.timed, exercises.untimed)
        found = match_operators(traced, samples)
        written, notes = _write_problems(wanted, samples, found, device, folder)

    def target(group: ModuleGroup) -> WorkloadTarget:
        share = shares.of[group.name]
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
        }
        return WorkloadTarget.model_validate(facts)

    targets = [target(each) for each in listed if each.name in written or not folder or each not in wanted]
    outside = max(1 - training.forward - training.backward - training.optimizer, 0) if training else shares.outside
    whole = {
        "bound_by": rates.limiter(work, seconds, outside),
        "outside_model": round(outside, 4),
        "training": training,
        "matches": found.matches,
        "near_misses": found.near_misses,
    }
    return WorkloadProfile(seconds=seconds, operators=work.operators, targets=targets, notes=notes, **whole)


def _largest_instance(group: ModuleGroup) -> int:
    return max(byte_count(each.state_dict()) for each in group.instances.values())


def _write_problems(
    groups: list[ModuleGroup],
    samples: dict[str, list[KeptCall]],
    found: ModelMatches,
    device: torch.device,
    folder: Path,
) -> tuple[set[str], list[str]]:
    """The names of those that have one, and why the others have none."""
    written, notes = set(), []
    for group in groups:
        try:
            if not samples[group.name]:
                raise ValueError("its calls cannot be copied, or differ between two runs with one seed")
            programs, structures = found.programs.get(group.name), found.structures[group.name]
            write_target(group, samples.pop(group.name), programs, structures, device, folder / group.name)
            written.add(group.name)
        except Exception as error:
            shutil.rmtree(folder / group.name, ignore_errors=True)
            notes.append(f"{group.name} is left out, since it cannot be saved: {str(error)[:300]}")
    return written, notes
