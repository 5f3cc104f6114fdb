"""Finds the kernel library's operators in a workload's modules, from the calls that they really got."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from ...ops.matching.programs import LiftedCall, programs_for, recognised_in
from ...ops.matching.records import NearMiss, OperatorMatch, TargetPrograms
from ...ops.matching.selection import CallFacts, ObservedCall, call_facts, select_programs
from ...ops.matching.steps import Recognised
from ...ops.matching.structure import structure_of
from ...ops.matching.trace import ModuleTrace, TraceTooLarge, path_in_module, trace_call
from ...runtime.tensors.tree import clone_tensors, tensors
from .recorder import KeptCall
from .targets import ModuleGroup

_FAMILIES = {
    "rms_norm": "norm",
    "layer_norm": "norm",
    "gated_activation": "activation",
    "decode_attention": "attention",
    "cross_attention": "attention",
    "routed_experts": "experts",
}
"""What a near miss of each is called."""


class ModelMatches(NamedTuple):
    matches: list[OperatorMatch]
    near_misses: list[NearMiss]
    programs: dict[str, TargetPrograms]
    """By the name of each group for which the library should gain."""
    structures: dict[str, list[str]]
    """By the name of each group: one for each way in which its traced calls went."""


class _SampleFindings(NamedTuple):
    facts: CallFacts
    lifted: LiftedCall
    structure: str | None


def match_operators(
    groups: Sequence[ModuleGroup], samples: Mapping[str, list[KeptCall]], only_counted: Collection[str] = ()
) -> ModelMatches:
    """A place that lies in several groups' modules is counted once.

    A stack of layers takes seconds to trace. Of the groups that are `only_counted`, one call is, and gives no program.
    """
    usable, unusable, near_misses, programs = set[Recognised](), dict[Recognised, str](), list[NearMiss](), {}
    structures = {group.name: set[str]() for group in groups}
    for group in groups:
        observed = []
        for sample in _smallest_and_largest(samples[group.name])[: 1 if group.name in only_counted else None]:
            facts, lifted, structure = _examine(group, sample)
            if structure:
                structures[group.name].add(structure)
            observed.append(ObservedCall(facts, lifted.programs))
            near_misses += lifted.near_misses
            in_programs = {each for program in lifted.programs for each in recognised_in(program.steps)}
            for path in (x for x, kind in group.configuration_of.items() if kind == sample.kind.configuration):
                usable |= {_in_model(each, group, path) for each in in_programs}
                unusable |= {_in_model(each, group, path): reason for each, reason in lifted.unusable.items()}
        index = path_in_module(group.index_names[0]) if group.index_names else None
        if group.name not in only_counted and (selected := select_programs(observed, index)):
            programs[group.name] = selected
    counts = Counter(operator for operator, _ in {each[:2] for each in (*usable, *unusable)})
    matches = [OperatorMatch(operator=name, count=count) for name, count in sorted(counts.items())]
    told = _worth_telling(near_misses, usable, unusable)
    return ModelMatches(matches, told, programs, {name: sorted(each) for name, each in structures.items()})


def _in_model(recognised: Recognised, group: ModuleGroup, path: str) -> Recognised:
    """Its place in the instance at this path. A weight is known by its id, since a tied one has two paths."""
    weights = {path_in_module(name): id(each) for name, each in group.instances[path].named_parameters()}
    place = weights.get(recognised.place) or path_in_module(path) + recognised.place.removeprefix("module")
    return recognised._replace(place=str(place))


def _worth_telling(misses: list[NearMiss], usable: set[Recognised], unusable: dict[Recognised, str]) -> list[NearMiss]:
    """One for each operator and class of module, unless another trace of that class matched."""
    matched = {(_FAMILIES.get(each.operator, each.operator), each.module) for each in (*usable, *unusable)}
    told = {(x.operator, x.module): x.reason for x in misses if (x.operator, x.module) not in matched}
    for each in unusable.keys() - usable:
        told[each.operator, each.module] = f"it is recognised, but its module cannot be rewritten: {unusable[each]}"
    return [NearMiss(operator=operator, module=module, reason=why) for (operator, module), why in sorted(told.items())]


def _smallest_and_largest(samples: list[KeptCall]) -> list[KeptCall]:
    """Of each kind of call."""
    by_kind: dict[int, list[KeptCall]] = {}
    for sample in sorted(samples, key=lambda each: each.kind.volume(each.seen)):
        by_kind.setdefault(id(sample.kind), []).append(sample)
    return [
        x
        for calls in by_kind.values()
        for x in [calls[0], calls[-1]][: 1 + (calls[0].seen.sizes != calls[-1].seen.sizes)]
    ]


def _examine(group: ModuleGroup, sample: KeptCall) -> _SampleFindings:
    original, index = group.instances[sample.seen.path], group.index_of[sample.seen.path]
    args, kwargs = sample.call
    facts = call_facts(original, args, kwargs, index, group.index_names)
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            trace = _trace(original, sample, index, group.autocast)
            lifted = _under_autocast(group, original) if group.autocast else programs_for(trace)
            return _SampleFindings(facts, lifted, structure_of(trace))
    except (TraceTooLarge, RecursionError):  # The modules inside it are traced by themselves.
        return _SampleFindings(facts, LiftedCall([], [], {}), None)
    except Exception as error:  # The user's module may do anything. Its profile must not be lost to that.
        reason = f"it cannot be traced: {type(error).__name__}: {str(error)[:200]}"
        miss = NearMiss(operator="any", module=group.class_name, reason=reason)
        return _SampleFindings(facts, LiftedCall([], [miss], {}), None)


def _trace(original: torch.nn.Module, sample: KeptCall, index: int | None, autocast: str | None) -> ModuleTrace:
    """Traces a copy that shares the module's parameters, so that its state does not move."""
    module = copy.deepcopy(original, {id(each): each for each in original.parameters()})
    args, kwargs = clone_tensors(sample.call, index=index)
    if autocast is None:
        return trace_call(module, args, kwargs, index)
    device = "cuda" if any(each.is_cuda for each in tensors(sample.call).values()) else "cpu"
    with torch.autocast(device, getattr(torch, autocast)):
        return trace_call(module, args, kwargs, index)


def _under_autocast(group: ModuleGroup, module: torch.nn.Module) -> LiftedCall:
    reason = "it runs under autocast, and the kernels take weights of their input's dtype"
    is_linear = any(each.dim() == 2 for each in module.parameters(recurse=False))
    return LiftedCall([], [NearMiss(operator="linear", module=group.class_name, reason=reason)] * is_linear, {})
