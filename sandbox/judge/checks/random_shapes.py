"""Checks the random shapes that a problem declares, and looks for the smallest one that fails."""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernelloop.errors import ProblemError

from ....problems.task import Case
from ..audit import describe_inputs
from ..calls import Call
from ..coverage import CoverageLog
from ..faults import Rejected
from ..pair import ModelPair

_DRAWS_PER_ROUND = 8
_SHRINKING_SECONDS = 10
_SHRINKING_CALLS = 150


def check_random_shapes(pair: ModelPair, coverage: CoverageLog) -> list[list[str]]:
    """Returns the inputs of each round, in words."""
    context, rounds = pair.context, pair.context.task.random_rounds
    if not rounds:
        return []
    generator = random.Random(context.next_seed("shapes"))
    with context.problem_code():
        drawn = [context.task.random_case(generator) for _ in range(rounds * _DRAWS_PER_ROUND)]
    pool = sorted(drawn, key=lambda case: _size(case.inputs))
    checked = []
    # Evenly through the sizes, the smallest and largest included, so that the rounds span every bucket.
    chosen = [pool[round(number * (len(pool) - 1) / max(rounds - 1, 1))] for number in range(rounds)]
    # And one of each variety that those miss, such as a dtype or a recorded call.
    missed = {_variety(case): case for case in drawn if _variety(case) not in map(_variety, chosen)}
    for case in [*chosen, *list(missed.values())[: 4 * rounds]]:
        try:
            call = _check(pair, case)
        except Rejected as rejection:
            case, smallest = _shrink(pair, case, rejection, pool)
            raise smallest.amended(before=f"It fails on a random shape. The smallest found is {case.name}.") from None
        checked.append(describe_inputs(call))
        coverage.note_random_shape(call)
        del call
    return checked


def _variety(case: Case) -> str:
    return repr([value for value in case.inputs.values() if not isinstance(value, int | float | list | tuple)])


def _check(pair: ModelPair, case: Case) -> Call:
    pair.start(case)
    call = pair.context.new_call(case, "shapes")
    pair.check(call, "observed")
    return call


def _shrink(pair: ModelPair, case: Case, rejection: Rejected, pool: list[Case]) -> tuple[Case, Rejected]:
    deadline, calls = time.monotonic() + _SHRINKING_SECONDS, 0
    options = _smaller(case, pool)
    # After a fault on the GPU, every later call fails whatever its shape.
    trustworthy = rejection.verdict.status == "incorrect" or pair.context.device.type == "cpu"
    while trustworthy and pair.runner.alive and calls < _SHRINKING_CALLS and time.monotonic() < deadline:
        if (option := next(options, None)) is None:
            break
        calls += 1
        try:
            _check(pair, option)
        except ProblemError:
            continue
        except Rejected as smaller:
            if smaller.verdict.status != rejection.verdict.status:
                break
            case, rejection, options = option, smaller, _smaller(option, pool)
    return case, rejection


def _smaller(case: Case, pool: list[Case]) -> Iterator[Case]:
    """Only lengths and values that the problem itself has drawn, so as to stay inside what it declares."""
    for key, value in case.inputs.items():
        seen = [other.inputs.get(key) for other in pool]
        options: list[Any] = []
        if isinstance(value, list):
            lists = [items for items in seen if isinstance(items, list)]
            if len(value) > min(map(len, lists), default=len(value)):
                options += [value[:place] + value[place + 1 :] for place in range(len(value))]
            for place, item in enumerate(value):
                lower = _lower_values(item, [one for items in lists for one in items])
                options += [[*value[:place], one, *value[place + 1 :]] for one in lower]
        else:
            options += _lower_values(value, seen)
        yield from (replace(Case.of_inputs(case.inputs | {key: x}, weight=0), init=case.init) for x in options)


def _lower_values(value: Any, seen: list[Any]) -> list[int]:
    lower = sorted({one for one in seen if type(one) is int and type(value) is int and one < value})
    # Halving the distance each time finds a threshold in few calls.
    return list(dict.fromkeys(lower[-max(len(lower) >> shift, 1)] for shift in range(len(lower).bit_length())))


def _size(value: Any) -> float:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return abs(value) + 1 if isinstance(value, int | float) else 0
