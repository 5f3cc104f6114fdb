"""Writes a traced call as straight-line programs over the library's operators."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..table import OPERATORS
from .lifting import Lifter, OperatorPattern, TolerantLifter
from .records import FusedProgram, NearMiss
from .steps import Expression, ProgramStep, Recognised, Term, Unexplained, call_code, code_for, terms_in
from .trace import ModuleTrace, TracedValue, values_in


class LiftedProgram(NamedTuple):
    program: FusedProgram
    steps: list[ProgramStep]


class LiftedCall(NamedTuple):
    programs: list[LiftedProgram]
    """Each needs fewer conditions than the one before."""
    near_misses: list[NearMiss]
    unusable: dict[Recognised, str]
    """What was recognised in a module that has no program, and why it has none."""


def programs_for(trace: ModuleTrace) -> LiftedCall:
    """An operator that needs certain sizes is left out of the next program, until one holds at all sizes."""
    package = __name__.rsplit(".", 2)[0]
    patterns: dict[str, OperatorPattern] = {
        x: importlib.import_module(f"{package}.{x}.pattern").match for x in OPERATORS
    }
    programs, near_misses = list[LiftedProgram](), list[NearMiss]()
    while True:
        try:
            found = _program(lifter := Lifter(trace, patterns))
        except Unexplained as failure:
            if programs:
                break
            lifter = TolerantLifter(trace, patterns)
            steps = _steps_behind(lifter.exactly(values_in(trace.calls[-1].result)))
            return LiftedCall([], lifter.near_misses, dict.fromkeys(recognised_in(steps), str(failure)))
        near_misses += lifter.near_misses
        programs += [found] if recognised_in(found.steps) else []
        if not (limited := {step.function for step in found.steps if step.requires}):
            break
        del patterns[next(name for name in patterns if name in limited)]
    return LiftedCall(programs, near_misses, {})


def recognised_in(steps: list[ProgramStep]) -> set[Recognised]:
    return {each for step in steps for each in step.recognised}


def _program(lifter: Lifter) -> LiftedProgram:
    result = lifter.exactly(lifter.trace.calls[-1].result)
    steps = _steps_behind(result)
    names = {step: f"x{number}" for number, step in enumerate(steps)}
    if any(other is not step and other.number in step.covers for step in steps for other in steps):
        raise Unexplained("a part of a module would run twice")
    for op in lifter.trace.ops:
        if op.is_unrepeatable and not any(op.number in step.covers for step in steps):
            raise Unexplained(f"it draws random numbers or may branch on a tensor's values, with {op.name}")
    lines = [*_step_lines(steps, names), *_change_lines(lifter, names), f"return {code_for(result, names)}"]
    requires = [*dict.fromkeys(step.requires for step in steps if step.requires)]
    return LiftedProgram(FusedProgram(lines=lines, requires=requires), steps)


def _steps_behind(result: Any) -> list[ProgramStep]:
    found, waiting = dict[ProgramStep, None](), [*terms_in(result)]
    while waiting:
        if (step := waiting.pop().step) and step not in found:
            found[step] = None
            waiting += terms_in((step.args, step.kwargs))
    return sorted(found, key=lambda step: step.number)


def _step_lines(steps: list[ProgramStep], names: Mapping[ProgramStep, str]) -> Iterator[str]:
    counter = None
    for step in steps:
        extra = {}
        if counter and step.takes_counter:
            extra = {"counter": Expression(counter)}
        elif counter:
            yield f"{counter}.add_(1)"
        yield f"{names[step]} = {call_code(step.function, step.args, step.kwargs | extra, names)}"
        counter = step.counter
    if counter:
        yield f"{counter}.add_(1)"


def _change_lines(lifter: Lifter, names: Mapping[ProgramStep, str]) -> Iterator[str]:
    """The call's changes to its arguments and its module. Each is a step's, or that of a module which is called."""
    trace, missing = lifter.trace, object()
    changed = [
        x for x in trace.before | trace.after if _differ(trace.before.get(x, missing), trace.after.get(x, missing))
    ]
    ours = {
        x: lifter.provided[y]
        for x in changed
        if isinstance(y := trace.after.get(x), TracedValue) and y in lifter.provided
    }
    ours = {path: term for path, term in ours.items() if term.step is None or term.step in names}
    stored = {path: term for path, term in ours.items() if term.step}
    holders = {path.rpartition(".")[0] for path in stored}
    reached = [step.function for step in lifter.called.values() if step in names]
    reached += [
        code_for(each, names)
        for step in lifter.called.values()
        for each in (*step.args, *step.kwargs.values())
        if step in names and (isinstance(each, Expression) or (isinstance(each, Term) and each.step is None))
    ]
    for path, items in trace.tuples.items():
        if not stored.keys().isdisjoint(items):
            if not stored.keys() >= {*items}:
                raise Unexplained(f"it changes {path}")
            yield f"{path} = {code_for((*map(stored.pop, items),), names)}"
    for path in changed:
        before = trace.before.get(path)
        if path in stored:
            yield f"{path} = {code_for(stored[path], names)}"
        elif type(before) is int and trace.after.get(path) == before + 1 and path.rpartition(".")[0] in holders:
            yield f"{path} += 1"  # A cache with a window counts its tokens.
        elif path not in ours and not any(f"{path}.".startswith((f"{x}.", f"{x}[")) for x in reached):
            raise Unexplained(f"it changes {path}")


def _differ(before: Any, after: Any) -> bool:
    return before is not after and not (type(before) in (int, float, str, tuple) and repr(before) == repr(after))
