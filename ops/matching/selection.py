"""Joins the programs of a target's kinds of call, and finds the fewest facts that tell those kinds apart."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.guards.modules import facts_of, settings_in
from ...runtime.tensors.tree import leaves
from ..dispatch import MISSING, QuickModule, kind_of, rows_in
from ..table import OPERATORS
from .programs import LiftedProgram
from .records import FusedProgram, ProgramChoice, TargetPrograms
from .trace import argument_parts, path_in_module

_Kinds = dict[str, str | None]
"""What `kind_of` gives for each expression. None for a number that differs from call to call."""


class CallFacts(NamedTuple):
    kinds: _Kinds
    configuration: dict[str, str]
    """It also holds what a starter cannot tell apart, such as the code of two lambdas."""
    variables: dict[str, Any]
    """What a program's conditions read."""

    def meets(self, conditions: Sequence[str]) -> bool:
        """In doubt it does, since that only drops a program."""
        try:
            return all(eval(each, {"rows_in": rows_in}, self.variables) for each in conditions)
        except (AttributeError, LookupError, NameError, SyntaxError, TypeError):
            return True


class ObservedCall(NamedTuple):
    facts: CallFacts
    programs: list[LiftedProgram]


def call_facts(module: torch.nn.Module, args: Any, kwargs: Any, index: int | None, index_names: list[str]) -> CallFacts:
    """To be taken before the call."""
    facts: _Kinds = {}
    for path, part in argument_parts(args, kwargs, index):
        facts[path] = part[0] if type(part) is tuple else None if type(part) in (int, float) else _kind(part)
    held = {name: value for name, value in settings_in(module).items() if name not in index_names}
    held |= {path: item for name, value in held.items() if type(value) is tuple for path, item in leaves(value, name)}
    for name, inner in module.named_modules():
        held[name] = inner
        for key, weight in (inner._parameters | inner._buffers).items():
            held[own := f"{name}.{key}".lstrip(".")] = weight
            held |= {} if weight is None else {f"{own}.shape": weight.shape}
    facts |= {path_in_module(name): _kind(value) for name, value in held.items()}
    variables = {"module": QuickModule(module), "index": index, "args": args, "kwargs": kwargs}
    return CallFacts(facts, facts_of(module, index_names), variables)


def select_programs(calls: Sequence[ObservedCall], index: str | None) -> TargetPrograms | None:
    """None unless one of them should gain."""
    alike: dict[str, list[ObservedCall]] = {}
    for call in calls:
        alike.setdefault(repr((call.facts.kinds, call.facts.configuration)), []).append(call)
    kinds = [(group[0].facts.kinds, _agreed(group)) for group in alike.values()]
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
    """For calls that differ only in size. A program that differs between them has a size written into it.

    A program is kept only if every call that would run it gave it.
    """
    by_conditions: dict[tuple[str, ...], list[FusedProgram]] = {}
    for each in (each.program for call in calls for each in call.programs):
        by_conditions.setdefault(tuple(each.requires), []).append(each)
    kept, waiting = list[FusedProgram](), calls
    for conditions, (program, *others) in sorted(by_conditions.items(), key=lambda pair: -len(pair[0])):
        served = [call for call in (waiting if conditions else calls) if call.facts.meets(conditions)]
        is_given = all(any(each.program == program for each in call.programs) for call in served)
        if is_given and all(each == program for each in others):
            kept.append(program)
            waiting = [call for call in waiting if not call.facts.meets(conditions)]
    return kept


def _telling_facts(kinds: list[tuple[_Kinds, list[FusedProgram]]]) -> list[str]:
    """What the programs read is preferred, since another fact may hold only for the instances that were traced."""
    chosen: list[str] = []
    code = "\n".join(line for _, programs in kinds for each in programs for line in each.lines)
    varying = {path for facts, _ in kinds for path, kind in facts.items() if kind is None}
    for (one, ours), (other, theirs) in itertools.combinations(kinds, 2):
        differing = [x for x in one | other if x not in varying and one.get(x, MISSING) != other.get(x, MISSING)]
        if ours != theirs and differing and not {*chosen} & {*differing}:
            chosen.append(min(differing, key=lambda path: (path not in code, "[index]" not in path, len(path))))
    return chosen
