"""Joins the programs of a target's kinds of call, and finds the fewest facts that tell those kinds apart."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.guards.modules import settings_in
from ..dispatch import MISSING, kind_of
from ..table import OPERATORS
from .programs import LiftedProgram
from .records import FusedProgram, ProgramChoice, TargetPrograms
from .trace import argument_parts, path_in_module

CallFacts = dict[str, str | None]
"""What `kind_of` gives for each expression. None for a number that differs from call to call."""


class ObservedCall(NamedTuple):
    facts: CallFacts
    programs: list[LiftedProgram]


def call_facts(module: torch.nn.Module, args: Any, kwargs: Any, index: int | None, index_names: list[str]) -> CallFacts:
    """To be taken before the call."""
    facts: CallFacts = {}
    for path, part in argument_parts(args, kwargs, index):
        facts[path] = part[0] if type(part) is tuple else None if type(part) in (int, float) else _kind(part)
    held = {name: value for name, value in settings_in(module).items() if name not in index_names}
    for name, inner in module.named_modules():
        held[name] = inner
        for key, weight in (inner._parameters | inner._buffers).items():
            held[own := f"{name}.{key}".lstrip(".")] = weight
            held |= {} if weight is None else {f"{own}.shape": weight.shape}
    return facts | {path_in_module(name): _kind(value) for name, value in held.items()}


def select_programs(calls: Sequence[ObservedCall], index: str | None) -> TargetPrograms | None:
    """None unless one of them should gain."""
    alike: dict[str, list[ObservedCall]] = {}
    for call in calls:
        alike.setdefault(repr(call.facts), []).append(call)
    kinds = [(group[0].facts, _agreed(group)) for group in alike.values()]
    facts = _telling_facts(kinds)
    by_key: dict[tuple[str, ...], list[FusedProgram]] = {}
    for known, programs in kinds:
        key = tuple(known.get(path) or MISSING for path in facts)
        by_key[key] = programs if by_key.get(key, programs) == programs else []
    used = [*{repr(each): each for programs in by_key.values() for each in programs}.values()]
    steps = [step for call in calls for each in call.programs if each.program in used for step in each.steps]
    if not any(step.gains for step in steps):
        return None
    return TargetPrograms(
        operators=[name for name in OPERATORS if any(step.function == name for step in steps)],
        tuned=[name for name in OPERATORS if any(step.function == name and step.has_knobs for step in steps)],
        index=index,
        facts=facts,
        programs=used,
        choices=[ProgramChoice(kind=[*key], programs=[*map(used.index, x)]) for key, x in by_key.items() if x],
    )


def _kind(value: Any) -> str:
    return kind_of(lambda: value)


def _agreed(calls: list[ObservedCall]) -> list[FusedProgram]:
    """For calls that differ only in size. A program that differs between them has a size written into it."""
    by_conditions: dict[tuple[str, ...], list[FusedProgram]] = {}
    for each in (each.program for call in calls for each in call.programs):
        by_conditions.setdefault(tuple(each.requires), []).append(each)
    return [
        programs[0]
        for conditions, programs in sorted(by_conditions.items(), key=lambda pair: -len(pair[0]))
        if all(each == programs[0] for each in programs) and (conditions or len(programs) == len(calls))
    ]


def _telling_facts(kinds: list[tuple[CallFacts, list[FusedProgram]]]) -> list[str]:
    """What the programs read is preferred, since another fact may hold only for the instances that were traced."""
    chosen: list[str] = []
    code = "\n".join(line for _, programs in kinds for each in programs for line in each.lines)
    varying = {path for facts, _ in kinds for path, kind in facts.items() if kind is None}
    for (one, ours), (other, theirs) in itertools.combinations(kinds, 2):
        differing = [x for x in one | other if x not in varying and one.get(x, MISSING) != other.get(x, MISSING)]
        if ours != theirs and differing and not {*chosen} & {*differing}:
            chosen.append(min(differing, key=lambda path: (path not in code, "[index]" not in path, len(path))))
    return chosen
